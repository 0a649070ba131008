// OneFlow's wheel ships glog without this header, which logging.h includes inside namespace google.
#pragma once

using LogSeverity = int;
enum : int { GLOG_INFO, GLOG_WARNING, GLOG_ERROR, GLOG_FATAL, NUM_SEVERITIES };
enum : int { INFO, WARNING, ERROR, FATAL };
#define DFATAL_LEVEL ERROR

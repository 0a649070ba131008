// The time that each type of op takes, OneFlow's own and ours, in eager mode and in a graph.
#pragma once

#include <chrono>
#include <map>
#include <mutex>

#include "oneflow/core/kernel/kernel.pb.h"
#include "registry.h"

namespace libai {

// The start of the two classes that run a kernel, whose headers the wheel lacks.
struct EagerKernel {
  std::shared_ptr<of::OperatorConf> op;
};
struct GraphKernel {
  void *methods, *shape_helper;
  of::KernelConf conf;
};

class OpTimes {
 public:
  template<typename Run>
  void Measure(const of::OperatorConf& op, Run run) {
    if (!op.has_user_conf()) return run();  // a graph's own ops only pass data on, or wait
    const auto start = std::chrono::steady_clock::now();
    run();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    const std::lock_guard<std::mutex> lock(mutex_);
    auto& total = totals_[op.user_conf().op_type_name()];
    total.first += 1;
    total.second += taken.count();
  }

  // A line of name, calls and nanoseconds for each op since the last call.
  const char* Take() {
    const std::lock_guard<std::mutex> lock(mutex_);
    text_.clear();
    for (const auto& entry : totals_) {
      text_ += entry.first + " " + std::to_string(entry.second.first) + " " +
               std::to_string(Index(entry.second.second * 1e9)) + "\n";
    }
    totals_.clear();
    return text_.c_str();
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::pair<Index, double>> totals_;
  std::string text_;
};

}  // namespace libai

// The functions that libai/native/plugin.py calls through ctypes.
//
// This is the only source that includes OneFlow's headers, which take most of the compile time.
#include "new_ops.h"
#include "oneflow/core/framework/tensor_tuple.h"
#include "stock_ops.h"

// Python.h is often not installed, so the little that is used of its stable ABI is declared here.
extern "C" {
struct PyObject;
extern PyObject* PyExc_RuntimeError;
void PyErr_SetString(PyObject* type, const char* message);
PyObject* PyTuple_New(ssize_t size);
ssize_t PyTuple_Size(PyObject* tuple);
PyObject* PyTuple_GetItem(PyObject* tuple, ssize_t index);
int PyTuple_SetItem(PyObject* tuple, ssize_t index, PyObject* item);
}

// OneFlow exports these, but the headers that declare them include files that its wheel lacks.
namespace oneflow {
class StreamMgr {
 public:
  size_t UniqueStreamSize() const;
};
namespace one {
class OpExpr;
class OpInterpUtil {
 public:
  static Maybe<void> Dispatch(const OpExpr& op, const TensorTuple& inputs, TensorTuple* outputs);
};
void* PyTensor_New(const std::shared_ptr<Tensor>& tensor);
}  // namespace one
}  // namespace oneflow

namespace libai {
namespace {

// What a Python object holds right after its reference count and type.
template<typename T>
T& Payload(PyObject* object) {
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(object) + 2 * sizeof(void*));
}

}  // namespace

extern "C" {

// OneFlow makes its first stream when it first runs an op.
bool libai_op_has_run() { return of::Singleton<of::StreamMgr>::Get()->UniqueStreamSize() > 0; }

void libai_register(int threads, Sgemm* serial_sgemm) {
  Configure(threads, serial_sgemm);
  RegisterLayerNorm();
  RegisterActivations();
  RegisterArithmetic();
  RegisterSums();
  RegisterOptimizers();
  RegisterDropout();
  RegisterAttention();
  RegisterCrossEntropy();
}

// Runs a built op on a tuple of tensors, for which OneFlow's Python API has no general function.
PyObject* libai_dispatch(PyObject* op, PyObject* tensors, int output_count) {
  of::one::TensorTuple inputs(PyTuple_Size(tensors)), outputs(output_count);
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = Payload<std::shared_ptr<of::one::Tensor>>(PyTuple_GetItem(tensors, i));
  }
  try {
    of::one::OpInterpUtil::Dispatch(*Payload<of::one::OpExpr*>(op), inputs, &outputs).GetOrThrow();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  PyObject* results = PyTuple_New(output_count);
  for (int i = 0; results && i < output_count; ++i) {
    PyTuple_SetItem(results, i, static_cast<PyObject*>(of::one::PyTensor_New(outputs[i])));
  }
  return results;
}

// Replacements for functions that liboneflow calls.

void libai_sgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha, const float* a, int lda,
                 const float* b, int ldb, float beta, float* c, int ldc) {
  ThreadedSgemm(order, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
}

int libai_nap() { return Nap(); }

unsigned libai_one_core() { return 1; }

}  // extern "C"
}  // namespace libai

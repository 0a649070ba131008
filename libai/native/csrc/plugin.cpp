// The functions that libai/native/plugin.py calls through ctypes.
//
// This is the only source that includes OneFlow's headers, which take most of the compile time.
#include "all_to_all.h"
#include "attention_ops.h"
#include "bfloat16_ops.h"
#include "eager_memory.h"
#include "elementwise_ops.h"
#include "expert_ops.h"
#include "graph_memory.h"
#include "handover.h"
#include "loss_ops.h"
#include "low_rank_ops.h"
#include "many_ops.h"
#include "muon_ops.h"
#include "oneflow/core/framework/tensor_tuple.h"
#include "op_times.h"
#include "replay.h"
#include "stock_ops.h"
#include "waiting.h"

// Python.h is often not installed, so the little that is used of it is declared here.
extern "C" {
struct PyObject;
extern PyObject* PyExc_RuntimeError;
void PyErr_SetString(PyObject* type, const char* message);
void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
int Py_IsInitialized();
void Py_IncRef(PyObject* object);
void Py_DecRef(PyObject* optional_object);
PyObject* PyObject_CallObject(PyObject* function, PyObject* arguments);
PyObject* PyObject_Str(PyObject* object);
const char* PyUnicode_AsUTF8(PyObject* text);
int PyGILState_Check();
int PyGILState_Ensure();
void PyGILState_Release(int state);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* thread);
PyObject* PyTuple_New(ssize_t size);
ssize_t PyTuple_Size(PyObject* tuple);
PyObject* PyTuple_GetItem(PyObject* tuple, ssize_t index);
int PyTuple_SetItem(PyObject* tuple, ssize_t index, PyObject* item);
}

// OneFlow exports these, but the headers that declare them include files that its wheel lacks.
namespace oneflow {
namespace autograd {
struct GradMode {
  static bool is_enabled();
};
}  // namespace autograd
class DType;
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
class AutoGradCaptureState {
 public:
  virtual ~AutoGradCaptureState();
  size_t SaveTensorForBackward(const std::shared_ptr<Tensor>& tensor);
  std::vector<bool> input_requires_grad;
  TensorTuple saved_tensors;  // more members follow
};
class FunctionAutoGradCaptureState : public AutoGradCaptureState {};
class AutogradFunctionBase {
 public:
  using Pass = std::function<std::shared_ptr<TensorTuple>(
      const std::shared_ptr<FunctionAutoGradCaptureState>&, const TensorTuple&)>;
  static Maybe<TensorTuple> Apply(const std::string& name, const Pass& forward, const Pass& backward,
                                  const TensorTuple& inputs);
};
namespace functional {
Maybe<Tensor> LocalToGlobal(const std::shared_ptr<Tensor>& local, const Symbol<ParallelDesc>& placement,
                            const std::vector<Symbol<SbpParallel>>& sbp, const Shape& shape,
                            const Symbol<DType>& dtype, bool sync_data, bool copy);
}  // namespace functional
void* PyTensor_New(const std::shared_ptr<Tensor>& tensor);
}  // namespace one
}  // namespace oneflow

namespace libai {
namespace {

using of::one::TensorTuple;

OpTimes op_times;
Handovers handovers;
std::atomic<int64_t> queued_graph_runs{0};

// A tensor's pointer is the third word of its Python object, after the reference count and the type.
TensorTuple TensorsIn(PyObject* tuple) {
  TensorTuple tensors(PyTuple_Size(tuple));
  for (size_t i = 0; i < tensors.size(); ++i) {
    void** words = reinterpret_cast<void**>(PyTuple_GetItem(tuple, i));
    tensors[i] = *reinterpret_cast<std::shared_ptr<of::one::Tensor>*>(words + 2);
  }
  return tensors;
}

// pybind11 keeps a bare pointer in the third word, and the owning one after it.
const std::shared_ptr<of::one::OpExpr>& OpIn(PyObject* op) {
  return *reinterpret_cast<std::shared_ptr<of::one::OpExpr>*>(reinterpret_cast<void**>(op) + 3);
}

template<typename T>
const of::Symbol<T>& SymbolIn(PyObject* object) {
  return *reinterpret_cast<of::Symbol<T>**>(object)[2];
}

std::shared_ptr<TensorTuple> Run(const of::one::OpExpr& op, const TensorTuple& inputs, size_t output_count) {
  auto outputs = std::make_shared<TensorTuple>(output_count);
  of::one::OpInterpUtil::Dispatch(op, inputs, outputs.get()).GetOrThrow();
  return outputs;
}

// The tensors that `compute` returns as a tuple, or its exception as a RuntimeError.
template<typename Compute>
PyObject* ToPython(Compute compute) {
  try {
    const std::shared_ptr<TensorTuple> tensors = compute();
    PyObject* tuple = PyTuple_New(tensors->size());
    for (size_t i = 0; tuple && i < tensors->size(); ++i) {
      PyTuple_SetItem(tuple, i, static_cast<PyObject*>(of::one::PyTensor_New(tensors->at(i))));
    }
    return tuple;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

struct PythonLock {
  const int state = PyGILState_Ensure();
  ~PythonLock() { PyGILState_Release(state); }
};

// Takes over a reference, which any thread may then drop.
std::shared_ptr<PyObject> Owned(PyObject* optional_object) {
  return {optional_object, [](PyObject* object) {
    if (!Py_IsInitialized()) return;
    const PythonLock lock;
    Py_DecRef(object);
  }};
}

// `function(*arguments)`, which must return a tuple of tensors.
std::shared_ptr<TensorTuple> CallPython(PyObject* function, const TensorTuple& arguments) {
  const PythonLock lock;
  const auto tuple = Owned(ToPython([&] { return std::make_shared<TensorTuple>(arguments); }));
  const auto result = Owned(tuple ? PyObject_CallObject(function, tuple.get()) : nullptr);
  if (result) return std::make_shared<TensorTuple>(TensorsIn(result.get()));
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  const auto text = Owned(PyObject_Str(value));
  for (PyObject* part : {type, value, traceback}) Py_DecRef(part);
  const char* message = text ? PyUnicode_AsUTF8(text.get()) : nullptr;
  throw std::runtime_error(message ? message : "a backward pass failed");
}

}  // namespace

extern "C" {

// OneFlow makes its first stream when it first runs an op.
bool libai_op_has_run() { return of::Singleton<of::StreamMgr>::Get()->UniqueStreamSize() > 0; }

void libai_register(int threads) {
  UseThreads(threads);
  RegisterLayerNorm();
  RegisterActivations();
  RegisterArithmetic();
  RegisterCopies();
  RegisterSums();
  RegisterOptimizers();
  RegisterDropout();
  RegisterRmsNorm();
  RegisterSwiGlu();
  RegisterStore();
  RegisterAttention();
  RegisterRotary();
  RegisterCrossEntropy();
  RegisterHead();
  RegisterExperts();
  RegisterAdaptedProduct();
  RegisterConversion();
  RegisterMixedProduct();
  RegisterMixedGelu();
  RegisterRoundingNorm();
  RegisterMuon();
  RegisterAllToAll();
  RegisterMany();
  RegisterCacheWrite();
  RegisterReplay();
}

void libai_use_one_dnn(const OneDnn* library) { UseOneDnn(*library); }

double libai_seconds_of_products(const OneDnn* optional_library, Index m, Index n, Index k, int repeats) {
  return SecondsOfProducts(optional_library, m, n, k, repeats);
}

const char* libai_vector_instructions() { return VectorInstructions(); }

int64_t libai_operations() { return OperationsSoFar(); }

const char* libai_take_op_times() { return op_times.Take(); }

bool libai_add_rounded(Index n, const float* x, float scale, float limit, int64_t* sums) {
  return AddRounded(n, x, scale, limit, sums);
}

void libai_take_rounded(Index n, int64_t* sums, float scale, float* y) { TakeRounded(n, sums, scale, y); }

const void* libai_address_of(PyObject* one_tensor) { return AddressOf(TensorsIn(one_tensor)[0].get()); }

// Runs a built op on a tuple of tensors, for which OneFlow's Python API has no general function.
PyObject* libai_run(PyObject* op, PyObject* inputs, int output_count) {
  return ToPython([=] { return Run(*OpIn(op), TensorsIn(inputs), output_count); });
}

// A global tensor whose shard on each rank is the memory of the one tensor in `local`. OneFlow's Python API would
// replace that with a copy of the first rank's.
PyObject* libai_as_global(PyObject* local, PyObject* placement, PyObject* sbp, PyObject* dtype, const Index* shape,
                          int axes) {
  return ToPython([=] {
    const auto global = of::one::functional::LocalToGlobal(
        TensorsIn(local)[0], SymbolIn<of::ParallelDesc>(placement), {SymbolIn<of::SbpParallel>(sbp)},
        of::Shape(of::DimVector(shape, shape + axes)), SymbolIn<of::DType>(dtype), /*sync_data=*/false, /*copy=*/false);
    return std::make_shared<TensorTuple>(TensorTuple{global.GetPtrOrThrow()});
  });
}

// Tells autograd that the gradients of `inputs` are `gradient_op(gradient of output, *kept)`, after the first
// `passed` of them, which get the output's gradient as it is.
// autograd.Function could do it, but it leaks a little on every call and takes several times as long.
// The op has no gradient itself, so under `create_graph` the Python function `composed` runs in its place. That gets
// all of `kept`, and the op only the first `read` of them.
PyObject* libai_set_gradient(PyObject* gradient_op, PyObject* output, PyObject* inputs, PyObject* kept,
                             int passed, int read, PyObject* composed) {
  const auto forward = [=](const auto& state, const TensorTuple&) {
    for (const auto& tensor : TensorsIn(kept)) state->SaveTensorForBackward(tensor);
    return std::make_shared<TensorTuple>(TensorsIn(output));
  };
  Py_IncRef(composed);
  const auto backward = [op = OpIn(gradient_op), count = PyTuple_Size(inputs) - passed, passed, read,
                         composed = Owned(composed)](const auto& state, TensorTuple arguments) {
    const bool creates_graph = of::autograd::GradMode::is_enabled();
    for (const auto& tensor : state->saved_tensors) arguments.push_back(tensor);
    if (!creates_graph) arguments.resize(1 + read);
    auto gradients = std::make_shared<TensorTuple>();
    if (count) gradients = creates_graph ? CallPython(composed.get(), arguments) : Run(*op, arguments, count);
    gradients->insert(gradients->begin(), passed, arguments[0]);
    return gradients;
  };
  return ToPython([&] {
    return of::one::AutogradFunctionBase::Apply("libai_kernel", forward, backward, TensorsIn(inputs))
        .GetPtrOrThrow();
  });
}

void libai_offer_gradient(PyObject* tuple_of_one) { handovers.Offer(TensorsIn(tuple_of_one)[0]); }

// Replacements for functions that liboneflow calls.

of::Maybe<of::one::Tensor> libai_identity(const Handovers::Tensor& x) {
  if (handovers.Take(x)) return x;
  return of::one::functional::Identity(x);
}

void libai_sgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha, const float* a,
                 int lda, const float* b, int ldb, float beta, float* c, int ldc) {
  const Matrix left{a, lda, trans_a}, right{b, ldb, trans_b};
  if (order == kRowMajor) return MultiplyOnThreads({m, n, k, alpha, left, right, beta, c, ldc});
  MultiplyOnThreads({n, m, k, alpha, right, left, beta, c, ldc});
}

void* libai_copy(void* to, const void* from, size_t bytes) { return CopyBytes(to, from, bytes); }

void* libai_fill(void* to, int byte, size_t bytes) { return FillBytes(to, byte, bytes); }

bool libai_is_plain_data(of::DataType type) { return IsPlainData(type); }

void* libai_allocate(size_t alignment, size_t bytes) { return Allocate(alignment, bytes); }

void MakeBinAllocator(void* place, size_t alignment, std::unique_ptr<of::vm::Allocator>&& backend) asm(
    "_ZN7oneflow2vm12BinAllocatorINS0_14ThreadSafeLockEEC1EmOSt10unique_ptrINS0_9AllocatorESt14default_deleteIS5_EE");

void libai_make_allocator(void* place, size_t alignment, std::unique_ptr<of::vm::Allocator>&& backend) {
  if (!GivesPlainMemory(*backend)) return MakeBinAllocator(place, alignment, std::move(backend));
  new (place) TensorAllocator;
}

void libai_share_graph_memory(of::Plan* plan) { ShareGraphMemory(plan); }

void libai_finish_graph_memory(of::Plan* plan) { MoveIntoVariables(plan); }

void RunGraphKernel(const GraphKernel*, void*) asm("_ZNK7oneflow6Kernel6LaunchEPNS_13KernelContextE");

void libai_run_graph_op(const GraphKernel* self, void* context) {
  const bool computes = self->conf.op_attribute().op_conf().has_user_conf();
  if (computes) GraphIsComputing(true);
  RunGraphKernel(self, context);
  computes ? GraphIsComputing(false) : GraphMovedOn();
}

void AddGraphRun(void* queue, const void* graph) asm(
    "_ZN7oneflow2vm19LazyJobStreamPolicy14EnqueueNNGraphERKSt10shared_ptrINS_9NNGraphIfEE");
void RemoveGraphRun(void* queue) asm("_ZN7oneflow2vm19LazyJobStreamPolicy14DequeueNNGraphEv");

// OneFlow starts a run of a graph before it adds it to its queue. A run that ended first would be removed from
// an empty queue, which corrupts the heap.
void libai_add_graph_run(void* queue, const void* graph) {
  AddGraphRun(queue, graph);
  ++queued_graph_runs;
}

void libai_remove_graph_run(void* queue) {
  while (queued_graph_runs == 0) std::this_thread::sleep_for(std::chrono::microseconds(1));
  --queued_graph_runs;
  RemoveGraphRun(queue);
}

void libai_time_eager_op(const EagerKernel* self, void* call, void* stream, void* kernel, void* state, void* cache) {
  op_times.Measure(*self->op, [=] { RunEagerKernel(self, call, stream, kernel, state, cache); });
}

void libai_time_graph_op(const GraphKernel* self, void* context) {
  op_times.Measure(self->conf.op_attribute().op_conf(), [=] { libai_run_graph_op(self, context); });
}

// OneFlow's own loop never yields, so on a full machine it keeps the thread that it waits for from running.
of::Maybe<void> libai_wait_for_zero(const std::atomic<int64_t>* count) {
  if (*count > 0) {
    void* const python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    while (*count > 0) std::this_thread::sleep_for(std::chrono::microseconds(1));
    if (python) PyEval_RestoreThread(python);
  }
  return of::Maybe<void>::Ok();
}

int libai_nap() { return Nap(); }

unsigned libai_one_core() { return 1; }

}  // extern "C"
}  // namespace libai

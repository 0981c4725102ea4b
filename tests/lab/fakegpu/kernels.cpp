// Replaces aten's CUDA kernels by its CPU kernels, on aliases of the same memory and in the order of the stream.
// On an idle stream an op runs at once. On a busy one, a rehearsal on blank tensors gives its results' shapes, and the
// op itself is queued. As on a GPU, a queued op keeps no tensor alive.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "streams.h"

namespace {
using at::Tensor, c10::IValue, c10::OperatorHandle, c10::DispatchKey, torch::jit::Stack;
using Convert = std::function<Tensor(const Tensor&)>;

bool on_gpu(const Tensor& tensor) { return tensor.defined() && tensor.is_cuda(); }

Stack convert(Stack values, const Convert& change) {
  for (IValue& value : values)
    if (value.isTensor() && value.toTensor().defined()) {
      value = change(value.toTensor());
    } else if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (IValue& item : convert(value.toList().vec(), change)) list.push_back(item);
      value = list;
    }
  return values;
}

std::vector<Tensor> tensors(const Stack& values) {
  std::vector<Tensor> found;
  convert(values, [&](const Tensor& tensor) { return found.push_back(tensor), tensor; });
  return found;
}

Tensor alias(const Tensor& tensor) {
  if (!on_gpu(tensor)) return tensor;
  c10::Storage storage({}, tensor.storage().nbytes(), at::DataPtr(tensor.storage().mutable_data(), at::kCPU),
                       c10::GetCPUAllocator(), true);
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(DispatchKey::CPU),
                                                           tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return result._set_conj(tensor.is_conj()), result._set_neg(tensor.is_neg()), result;
}

// Host tensors are read at launch. A copy also keeps Python's objects, and so the GIL, out of the stream's thread.
Tensor capture(const Tensor& tensor) {
  if (on_gpu(tensor)) return alias(tensor);
  Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

struct Plain {  // no autograd, autocast or modes
  c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(DispatchKey::BackendSelect),
                                        c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

// So that loads which are sized for a GPU finish, a product of two huge matrices may repeat its first row.
bool takes_shortcut(const OperatorHandle& op, const Stack& values) {
  static const bool allowed = fakegpu::setting("FAKEGPU_SHORTCUT", 0);
  return allowed && op.operator_name() == c10::OperatorName("aten::mm", "") &&
         std::min(values[0].toTensor().numel(), values[1].toTensor().numel()) >= 2048 * 2048;
}

Stack on_cpu(const OperatorHandle& op, Stack values) {
  Plain plain;
  at::internal::lazy_init_num_threads();
  if (!takes_shortcut(op, values)) return op.callBoxed(&values), values;
  Tensor left = values[0].toTensor();
  return {left.slice(0, 0, 1).mm(values[1].toTensor()).expand({left.size(0), -1})};
}

// Runs the op on zeros, or else on ones, and leaves those in `values`. So it throws only what doesn't depend on the
// data.
Stack rehearse(const OperatorHandle& op, Stack& values) {
  for (int filler = 0;; filler++) try {
      Plain plain;
      Stack blanks = convert(values, [&](const Tensor& tensor) {
        return on_gpu(tensor) ? at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU))
                                    .fill_(filler)
                              : tensor;
      });
      for (IValue& value : blanks)
        if (value.isGenerator()) value = value.toGenerator().clone();
      Stack results = on_cpu(op, blanks);
      values = blanks;
      return results;
    } catch (const c10::Error&) {
      if (filler) throw;
    }
}

at::Generator cpu_generator(const IValue& given, c10::Device device) {
  at::Generator philox = given.isGenerator() ? given.toGenerator() : at::globalContext().defaultGenerator(device);
  TORCH_CHECK(philox.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  philox.set_offset(philox.get_offset() + 4);
  return at::detail::createCPUGenerator(c10::get_hash(philox.current_seed(), philox.get_offset()));
}

// The lists' tensors at one index are the operands of one op. Those at another may be on another device.
void check_foreach(const std::string& name, const Stack& values) {
  if (name.starts_with("aten::_foreach_copy")) return;
  std::vector<Tensor> first = tensors({values[0]});
  for (const IValue& value : values)
    for (size_t i = 0; value.isTensorList() && i < std::min(first.size(), value.toTensorList().size()); i++) {
      Tensor other = value.toTensorList()[i];
      bool has_scalar = (other.is_cpu() && !other.dim()) || (first[i].is_cpu() && !first[i].dim() && !name.ends_with("_"));
      TORCH_CHECK(other.device() == first[i].device() || has_scalar,
                  "Expected all tensors to be on the same device, but found at least two devices, ", first[i].device(),
                  " and ", other.device(), "!");
    }
}

c10::Device find_device(const OperatorHandle& op, const Stack& values) {
  std::optional<c10::Device> device;
  for (const IValue& value : values)
    if (value.isDevice()) device = value.toDevice();
  for (const Tensor& tensor : tensors(values))
    if (on_gpu(tensor) && !device) device = tensor.device();
  const std::string& name = op.schema().name();
  bool may_mix = name == "aten::copy_" || name.starts_with("aten::_ctc");
  if (name.starts_with("aten::_foreach")) return check_foreach(name, values), device.value();
  for (const IValue& value : values)
    if (!may_mix && (value.isTensor() || value.isTensorList()))  // indices may be on the host, and are neither
      for (const Tensor& tensor : tensors({value}))
        TORCH_CHECK(tensor.device() == *device || (tensor.is_cpu() && tensor.dim() == 0),
                    "Expected all tensors to be on the same device, but found at least two devices, ", *device, " and ",
                    tensor.device(), "!");
  return device.value();
}

bool needs_data(const OperatorHandle& op, const Stack& values) {
  if (op.schema().name() != "aten::index")
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  return std::ranges::any_of(tensors({values[1]}), [](auto& index) { return index.scalar_type() == at::kBool; });
}

void kernel(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  Stack given = torch::jit::pop(*stack, schema.arguments().size()), values = given, results;
  c10::cuda::CUDAGuard guard(find_device(op, given));
  c10::Device device = guard.current_device();
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  for (size_t i = 0; i < values.size(); i++)
    if (values[i].isDevice())
      values[i] = c10::Device(at::kCPU);
    else if (schema.arguments()[i].name() == "generator")
      values[i] = cpu_generator(values[i], device);
  // These CUDA kernels count their writes themselves. Those of fused optimizers don't.
  if (schema.name().starts_with("aten::_foreach") && schema.name().ends_with("_"))
    for (const Tensor& tensor : tensors({given[0]}))
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  fakegpu::load(schema.name());
  if (needs_data(op, given)) C10_CUDA_CHECK(cudaStreamSynchronize(stream));

  Stack used = convert(values, alias);
  bool done = false;
  try {
    done = fakegpu::run_if_idle(stream, [&] { results = on_cpu(op, used); });
  } catch (const c10::Error&) {  // the rehearsal throws it again, or else the queued op breaks the context
    if (needs_data(op, given)) throw;
  }
  if (!done) results = rehearse(op, used = values);

  // Results and resized `out` arguments get device memory.
  Plain plain;
  auto before = tensors(given), after = tensors(used);
  for (size_t i = 0; i < before.size(); i++)
    if (on_gpu(before[i]) && before[i].sizes() != after[i].sizes()) {
      before[i].resize_(after[i].sizes());
      if (done) alias(before[i]).copy_(after[i].clone());
    }
  Stack outputs = convert(results, [&](const Tensor& result) {
    for (size_t i = 0; i < before.size(); i++)
      if (result.is_same(after[i])) return before[i];
    auto options = result.options().device(device);
    return result.is_non_overlapping_and_dense() ? at::empty_strided(result.sizes(), result.strides(), options)
                                                 : at::empty(result.sizes(), options);
  });
  auto deliver = [targets = tensors(convert(outputs, alias))](const Stack& computed) {
    Plain plain;
    auto sources = tensors(computed);
    for (size_t i = 0; i < targets.size(); i++)
      if (targets[i].const_data_ptr() != sources[i].const_data_ptr()) targets[i].copy_(sources[i]);
  };
  if (done)
    deliver(results);
  else
    C10_CUDA_CHECK(
        fakegpu::launch(stream, [=, captured = convert(values, capture)] { deliver(on_cpu(op, captured)); }));
  stack->insert(stack->end(), outputs.begin(), outputs.end());
}

// Copies between devices stay torch's own, since they come down to cudaMemcpyAsync and copies within one.
void copy(const OperatorHandle& op, Stack* stack) {
  auto arguments = torch::jit::last(*stack, 3);
  Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  if (to.device() == from.device()) return kernel(op, stack);
  bool non_blocking = arguments[2].toBool();
  if (to.is_cuda() && from.is_cuda()) from = from.cpu();
  if (to.is_cuda() && to.dtype() != from.dtype()) from = from.to(to.dtype());
  if (from.is_cuda() && to.dtype() != from.dtype()) from = from.to(to.dtype());
  torch::jit::drop(*stack, 3), stack->push_back(at::native::copy_(to, from, non_blocking));
}

// These CPU kernels only call other ops, which then draw from the device's generator.
void composite(const OperatorHandle& op, Stack* stack) { op.callBoxedForDispatchKey(DispatchKey::CPU, *stack); }

// Ops that launch no kernel stay torch's own. ALSO have no CUDA entry, but choose a device's kernel inside.
const std::set<std::string> REAL{"empty",         "empty_strided",       "resize_",  "set_", "is_set_to",
                                 "record_stream", "_local_scalar_dense", "is_pinned"};
const std::set<std::string> ALSO{"copy_", "convolution", "convolution_backward"};

const bool registered = [] {
  struct Quiet : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  c10::WarningUtils::WarningHandlerGuard warnings(&quiet);
  auto& dispatcher = c10::Dispatcher::singleton();
  std::map<std::string, torch::Library*> libraries;  // never destroyed
  for (auto space : {"aten", "torchvision"})
    libraries[space] = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& full : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(full);
    auto* library = libraries[full.name.substr(0, full.name.find("::"))];
    if (!op || !library) continue;
    std::string name = full.name.substr(full.name.find("::") + 2);
    auto& returns = op->schema().returns();
    bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    if (is_view || REAL.contains(name) || !(op->hasKernelForDispatchKey(DispatchKey::CUDA) || ALSO.contains(name)))
      continue;
    using Function = torch::CppFunction;
    library->impl(c10::toString(full).c_str(), name == "copy_"            ? Function::makeFromBoxedFunction<copy>()
                                               : name == "native_dropout" ? Function::makeFromBoxedFunction<composite>()
                                                                          : Function::makeFromBoxedFunction<kernel>());
  }
  auto& context = at::globalContext();  // what has no CPU kernel must not be chosen
  context.setUserEnabledCuDNN(false), context.setSDPUseCuDNN(false), context.setSDPUseFlash(false),
      context.setSDPUseMemEfficient(false);
  return true;
}();
}  // namespace

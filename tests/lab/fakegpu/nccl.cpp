// NCCL's calls: what waits on the host, what waits on a stream, and what an abort leaves behind.
#include <array>
#include <cstring>
#include <random>
#include <utility>

#include "communicator.h"

using namespace fakegpu;
using std::string, std::to_string;

namespace {
constexpr size_t ALGORITHM_BYTES = 8 * MIB, SMALL_MESSAGE = 64 << 10;

// A group posts all its messages before it waits for any, so that sends and receives may cross.
struct Call {
  ncclComm_t comm;
  cudaStream_t stream;
  bool is_send;
  std::function<void(const string&turn)> post, finish;  // `turn` tells a graph's replays apart
};
struct Connection {
  ncclComm_t comm;
  string tag;
  std::vector<int> peers;
  size_t bytes;
};
thread_local struct {
  int depth;
  std::vector<Call> calls;
  std::vector<Connection> connections;
  std::vector<ncclComm_t> aborted;
} group;

bool allocate(ncclComm_t comm, size_t bytes) {
  void* buffer;
  if (cudaMalloc(&buffer, bytes)) return cudaGetLastError(), false;
  return comm->buffers.push_back(buffer), true;
}

// Waits for every graph that holds the communicator to be destroyed, and then for the whole device.
void release(ncclComm_t comm) {
  if (comm->is_released.exchange(true)) fputs("fakegpu: a communicator was freed twice\n", stderr), abort();
  comm->leave();
  while (comm->graphs.use_count() > 1) usleep(1000);
  drain(comm->device);
  for (void* buffer : std::exchange(comm->buffers, {})) cudaFree(buffer);
}

ncclResult_t connect(const std::vector<Connection>& connections) {
  for (auto& [comm, tag, peers, bytes] : connections) {
    if (bytes && !allocate(comm, bytes)) return ncclUnhandledCudaError;
    comm->post(tag, peers, "", 0);
  }
  for (auto& [comm, tag, peers, bytes] : connections)
    for (int peer : peers)
      if (string nothing; !comm->take(tag, peer, nothing)) return ncclInternalError;
  return ncclSuccess;
}

Task kernel_of(const std::vector<Call>& batch, cudaStream_t stream) {
  ncclComm_t comm = batch[0].comm;
  auto run = [=](const string& turn) {
    comm->check_network();
    for (auto& call : batch) call.post(turn);
    for (auto& call : batch) call.finish(turn);
  };
  cudaStreamCaptureStatus status;
  if (cudaStreamIsCapturing(stream, &status), status == cudaStreamCaptureStatusActive)
    return [run, held = comm->graphs, replays = std::make_shared<int>()] { run("r" + to_string(++*replays)); };
  return [run, comm, ticket = comm->launched++] {
    comm->await([&] { return comm->finished == ticket; });
    run("");
    comm->finished++;
  };
}

ncclResult_t flush() {
  if (group.depth) return ncclSuccess;
  auto [_, calls, connections, aborted] = std::exchange(group, {});
  for (ncclComm_t comm : aborted) release(comm);
  if (ncclResult_t failure = connect(connections)) return failure;
  std::ranges::stable_sort(calls, {}, &Call::is_send);
  std::map<cudaStream_t, std::vector<Call>> by_stream;
  for (Call& call : calls) by_stream[call.stream].push_back(call);
  for (auto& [stream, batch] : by_stream)
    if (launch(stream, kernel_of(batch, stream))) return ncclUnhandledCudaError;
  return ncclSuccess;
}

// The first use of a route connects it, which blocks the host until the peers do the same.
void use_route(ncclComm_t comm, const string& route, const string& tag, std::vector<int> peers, size_t bytes) {
  if (comm->connected.insert(route).second) group.connections.push_back({comm, "connect-" + tag, peers, bytes});
}

void use_algorithm(ncclComm_t comm, const string& name) {
  use_route(comm, name, name, comm->everyone(), ALGORITHM_BYTES);
}

string next_number(ncclComm_t comm, const string& channel) {
  string number = to_string(comm->counts[channel]++);
  return comm->log(channel + " #" + number), number;
}

size_t width(ncclDataType_t type) { return std::array{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}.at(type); }

// An aborted kernel leaves garbage. It is finite, so that no check for NaN finds it, and differs between ranks.
// Integers stay unwritten: torch takes sizes from them, which a real abort leaves stale but not wild.
void spoil(ncclComm_t comm, void* out, size_t count, ncclDataType_t type) {
  if (out && type >= ncclFloat16) memset(out, 0x41 + comm->rank % 8, count * width(type));
}

template <class T, class Wide = T>
void reduce_as(const Parts& parts, size_t first, size_t count, ncclRedOp_t op, void* out) {
  for (size_t i = 0; i < count; i++) {
    auto at = [&](size_t rank) { return Wide(reinterpret_cast<const T*>(parts[rank].data())[first + i]); };
    Wide a = at(0);
    for (size_t rank = 1; rank < parts.size(); rank++) {
      Wide b = at(rank);
      a = op == ncclProd ? a * b : op == ncclMax ? std::max(a, b) : op == ncclMin ? std::min(a, b) : a + b;
    }
    static_cast<T*>(out)[i] = T(op == ncclAvg ? a / Wide(parts.size()) : a);
  }
}

void reduce(const Parts& parts, size_t first, size_t count, ncclDataType_t type, ncclRedOp_t op, void* out) {
  static const std::array by_type{reduce_as<int8_t>,        reduce_as<uint8_t>,
                                  reduce_as<int32_t>,       reduce_as<uint32_t>,
                                  reduce_as<int64_t>,       reduce_as<uint64_t>,
                                  reduce_as<__half, float>, reduce_as<float>,
                                  reduce_as<double>,        reduce_as<__nv_bfloat16, float>};
  by_type.at(type)(parts, first, count, op, out);
}

void concatenate(const Parts& parts, size_t first, size_t bytes, void* out) {
  for (size_t rank = 0; rank < parts.size(); rank++)
    memcpy((char*)out + rank * bytes, parts[rank].data() + first, bytes);
}

struct Collective {
  string name;
  const void* in;  // null if this rank gives nothing
  size_t in_count;
  void* out;  // null if it gets nothing
  size_t out_count;
  ncclDataType_t type;
  std::function<void(const Parts&)> combine;
};

// Every rank gets every rank's input. Calls pair by order alone, and ones that differ hang until they are aborted.
ncclResult_t enqueue(const Collective& call, ncclComm_t comm, cudaStream_t stream) {
  if (comm->aborted) return ncclInvalidArgument;
  if (call.in_count == 0) return ncclSuccess;
  size_t bytes = call.in_count * width(call.type);
  use_algorithm(comm, call.name != "allreduce" ? "ring" : bytes <= SMALL_MESSAGE ? "tree" : "switch");
  string tag = next_number(comm, "all") + call.name + "-" + to_string(call.in_count) + "-" + to_string(call.type);
  auto post = [=](auto& turn) { comm->post(tag + turn, comm->everyone(), call.in, call.in ? bytes : 0); };
  auto finish = [=](auto& turn) {
    if (Parts parts; !comm->take_all(tag + turn, parts))
      spoil(comm, call.out, call.out_count, call.type);
    else if (call.out)
      call.combine(parts);
  };
  return group.calls.push_back({comm, stream, false, post, finish}), flush();
}

// Waits on the host for all ranks. One that fails here leaves the others waiting, with nothing to abort.
ncclResult_t join(ncclComm_t* out, const string& id, int size, int rank) {
  int device;
  cudaDeviceProp gpu;
  if (cudaGetDevice(&device) || cudaGetDeviceProperties(&gpu, device)) return ncclUnhandledCudaError;
  auto comm = new ncclComm{id, rank, size, device, read_gpus().at(gpu.pciBusID - 1).uuid};
  comm->arrive();
  if (!allocate(comm, setting("FAKEGPU_COMMUNICATOR_MIB", 32) * MIB)) return ncclUnhandledCudaError;
  Parts gpus, hosts;
  string here = getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : host();
  if (!comm->exchange("gpus", here + comm->uuid, gpus) || !comm->exchange("hosts", here, hosts))
    return ncclInternalError;
  bool may_share = NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 0) && setting("NCCL_MULTI_RANK_GPU_ENABLE", 0);
  if (!may_share && std::set(gpus.begin(), gpus.end()).size() < gpus.size()) return ncclInvalidUsage;
  comm->hosts = hosts;
  for (auto algorithm : {"tree", "ring", "switch"})
    if (!setting("NCCL_RUNTIME_CONNECT", 1)) use_algorithm(comm, algorithm);
  return *out = comm, flush();
}
}  // namespace

extern "C" {
ncclResult_t ncclGetUniqueId(ncclUniqueId* out) {
  return *out = {}, sprintf(out->internal, "%d-%x", getpid(), std::random_device()()), ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  return join(out, id.internal, size, rank);
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return join(out, id.internal, size, rank);
}
ncclResult_t ncclCommCount(ncclComm_t comm, int* out) { return *out = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* out) { return *out = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* out) { return *out = comm->error, ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return comm->await([&] { return comm->finished == comm->launched; }), ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return comm ? release(comm) : void(), ncclSuccess; }
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t*, void*, ncclDataType_t, ncclScalarResidence_t, ncclComm_t) {
  return ncclInvalidUsage;
}
ncclResult_t ncclCommRegister(ncclComm_t, void*, size_t, void** out) { return *out = nullptr, ncclSuccess; }
ncclResult_t ncclCommDeregister(ncclComm_t, void*) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return group.depth++, ncclSuccess; }
ncclResult_t ncclGroupEnd() { return group.depth ? (group.depth--, flush()) : ncclInvalidUsage; }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->log("abort");
  return comm->aborted = true, group.aborted.push_back(comm), flush();
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  string tag = "split" + to_string(parent->splits++);
  Parts wishes;
  *out = nullptr, parent->log(tag);
  if (!parent->exchange(tag, to_string(color) + " " + to_string(key), wishes)) return ncclInternalError;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int size = 0, rank = 0;
  for (int peer = 0, its_color, its_key; peer < parent->size; peer++)
    if (sscanf(wishes[peer].c_str(), "%d %d", &its_color, &its_key), its_color == color)
      size++, rank += std::pair(its_key, peer) < std::pair(key, parent->rank);
  return join(out, parent->id + tag + "-" + to_string(color), size, rank);
}

#define REST ncclComm_t comm, cudaStream_t stream
ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, REST) {
  auto combine = [=](auto& parts) { reduce(parts, 0, count, type, op, out); };
  return enqueue({"allreduce", in, count, out, count, type, combine}, comm, stream);
}
ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, REST) {
  auto combine = [=](auto& parts) { reduce(parts, 0, count, type, op, out); };
  void* target = comm->rank == root ? out : nullptr;
  return enqueue({"reduce" + to_string(root), in, count, target, count, type, combine}, comm, stream);
}
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, REST) {
  auto combine = [=](auto& parts) { reduce(parts, comm->rank * count, count, type, op, out); };
  return enqueue({"reducescatter", in, count * comm->size, out, count, type, combine}, comm, stream);
}
ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, REST) {
  auto combine = [=](auto& parts) { memcpy(out, parts[root].data(), parts[root].size()); };
  const void* source = comm->rank == root ? in : nullptr;
  void* target = source == out ? nullptr : out;
  return enqueue({"broadcast" + to_string(root), source, count, target, count, type, combine}, comm, stream);
}
ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, REST) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, REST) {
  auto combine = [=](auto& parts) { concatenate(parts, 0, count * width(type), out); };
  return enqueue({"allgather", in, count, out, count * comm->size, type, combine}, comm, stream);
}
ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root, REST) {
  auto combine = [=](auto& parts) { concatenate(parts, 0, count * width(type), out); };
  void* target = comm->rank == root ? out : nullptr;
  return enqueue({"gather" + to_string(root), in, count, target, count * comm->size, type, combine}, comm, stream);
}
ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, REST) {
  auto combine = [=, bytes = count * width(type)](auto& parts) { concatenate(parts, comm->rank * bytes, bytes, out); };
  return enqueue({"alltoall", in, count * comm->size, out, count * comm->size, type, combine}, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, REST) {
  use_route(comm, "to" + to_string(peer), "from" + to_string(comm->rank), {peer}, 0);
  string tag = "peer" + next_number(comm, "to" + to_string(peer));
  auto post = [=](auto& turn) { comm->post(tag + turn, {peer}, in, count * width(type)); };
  auto finish = [=](auto& turn) { comm->await([&] { return !comm->has(tag + turn, comm->rank, peer); }); };
  return group.calls.push_back({comm, stream, true, post, finish}), flush();
}
ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, REST) {
  use_route(comm, "from" + to_string(peer), "from" + to_string(peer), {peer}, 0);
  string tag = "peer" + next_number(comm, "from" + to_string(peer));
  auto finish = [=](auto& turn) {
    if (string data; comm->take(tag + turn, peer, data))
      data.copy((char*)out, count * width(type));
    else
      spoil(comm, out, count, type);
  };
  return group.calls.push_back({comm, stream, false, [](auto&) {}, finish}), flush();
}
}

#include "machine.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <fstream>
#include <sstream>

namespace fakegpu {
namespace {
constexpr int64_t CONTEXT_BYTES = 200 * MIB, SAMPLE_NS = 100'000'000;

// A file of contexts. Each one's process locks a byte of it, so a context ends when its process does.
struct Table {
  static constexpr int SIZE = 256;
  int file = open((folder() + "/" + host() + ".contexts").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  Context* slots = (Context*)mmap(nullptr, SIZE * sizeof(Context), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);

  Table() {
    if (ftruncate(file, SIZE * sizeof(Context))) perror("fakegpu: FAKEGPU_DIR"), abort();
  }

  bool is_live(int slot) {
    struct flock byte = {F_WRLCK, SEEK_SET, slot, 1};
    return slots[slot].pid && !fcntl(file, F_OFD_GETLK, &byte) && byte.l_type != F_UNLCK;
  }
};

Table& table() {
  static Table only;
  return only;
}

void add_contexts(std::vector<Gpu>& gpus) {
  for (int slot = 0; slot < Table::SIZE; slot++) {
    Context& context = table().slots[slot];
    if (!table().is_live(slot) || size_t(context.gpu) >= gpus.size()) continue;
    Gpu& gpu = gpus[context.gpu];
    gpu.used += context.bytes;
    gpu.pids.push_back(context.pid);
    if (gpu.utilization >= 0 && (context.running || now() - context.last_ran < SAMPLE_NS)) gpu.utilization = 100;
  }
}
}  // namespace

std::string folder() { return getenv("FAKEGPU_DIR") ? getenv("FAKEGPU_DIR") : "/nonexistent"; }

std::string host() {
  char name[256] = {};
  gethostname(name, sizeof name - 1);
  return name;
}

int64_t now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

std::vector<Gpu> read_gpus() {
  std::vector<Gpu> gpus;
  std::ifstream file(folder() + "/" + host());
  for (std::string line; getline(file, line);) {
    Gpu gpu{int(gpus.size())};
    std::istringstream fields(line);
    if (!(fields >> gpu.uuid >> gpu.utilization >> gpu.used >> gpu.total >> gpu.watts >> gpu.numa_node)) continue;
    for (unsigned pid; fields >> pid;) gpu.pids.push_back(pid);
    gpu.used *= MIB;
    gpu.total *= MIB;
    gpus.push_back(gpu);
  }
  if (!gpus.empty()) add_contexts(gpus);
  return gpus;
}

Context* open_context(int gpu) {
  static std::atomic<int> next;
  for (int slot; (slot = next++) < Table::SIZE;)
    if (struct flock byte = {F_WRLCK, SEEK_SET, slot, 1}; !fcntl(table().file, F_SETLK, &byte)) {
      Context& context = table().slots[slot];
      context.pid = getpid(), context.gpu = gpu, context.running = 0, context.bytes = CONTEXT_BYTES;
      return &context;
    }
  fputs("fakegpu: too many contexts\n", stderr), abort();
}
}  // namespace fakegpu

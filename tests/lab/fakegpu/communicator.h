// An NCCL communicator between processes that share a folder, on any host. A message is a file, named by
// communicator, tag, sender and receiver.
#pragma once
#include <fcntl.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <memory>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "streams.h"

using Parts = std::vector<std::string>;  // by rank

struct ncclComm {  // never freed
  std::string id;
  int rank, size, device;
  std::string uuid;
  Parts hosts;
  int splits = 0;
  std::map<std::string, int> counts;  // of calls, by channel
  std::set<std::string> connected;
  std::vector<void*> buffers;
  std::shared_ptr<int> graphs = std::make_shared<int>();  // each captured call shares it
  std::atomic<int> launched = 0, finished = 0;            // its kernels run in order, whatever their streams
  std::atomic<bool> aborted = false, is_released = false;
  std::atomic<ncclResult_t> error = ncclSuccess;

  // A rank locks one byte of this file for as long as its communicator lives.
  int presence = open((fakegpu::folder() + "/" + id).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);

  void arrive() {
    struct flock byte = {F_WRLCK, SEEK_SET, rank, 1};
    fcntl(presence, F_SETLK, &byte);
  }

  void leave() { close(std::exchange(presence, -1)); }

  // Only a connection between hosts shows that its other end has gone.
  bool has_lost(int peer) {
    struct flock byte = {F_WRLCK, SEEK_SET, peer, 1};
    return !hosts.empty() && hosts[peer] != hosts[rank] && !fcntl(presence, F_GETLK, &byte) && byte.l_type == F_UNLCK;
  }

  // Tests make these files: the first fails this GPU's next transfer, and the second fails all while it exists.
  void check_network() {
    std::string once = fakegpu::folder() + "/network-error." + uuid, down = fakegpu::folder() + "/network-down." + uuid;
    if (!unlink(once.c_str()) || !access(down.c_str(), F_OK)) error = ncclRemoteError;
  }

  std::string path(const std::string& tag, int from, int to) {
    return fakegpu::folder() + "/" + id + "." + tag + "." + std::to_string(from) + ">" + std::to_string(to);
  }

  void log(const std::string& what) {
    if (fakegpu::setting("FAKEGPU_LOG", 0))
      fprintf(stderr, "fakegpu: thread %d, %s rank %d: %s\n", gettid(), id.c_str(), rank, what.c_str());
  }

  // False if it was aborted first. A network error ends no wait: the kernel spins on.
  bool await(const std::function<bool()>& condition) {
    for (int pause = 50; !aborted; usleep(pause), pause = std::min(pause * 3 / 2, 5000))
      if (!error && condition()) return true;
    return false;
  }

  void post(const std::string& tag, const std::vector<int>& peers, const void* data, size_t bytes) {
    if (aborted || error) return;
    std::string draft = path(tag, rank, -1);
    if (!std::ofstream(draft).write(static_cast<const char*>(data), bytes).flush())
      throw std::runtime_error("cannot write " + draft);
    for (int peer : peers) link(draft.c_str(), path(tag, rank, peer).c_str());
    unlink(draft.c_str());
  }

  bool has(const std::string& tag, int from, int to) { return access(path(tag, from, to).c_str(), F_OK) == 0; }

  bool take(const std::string& tag, int peer, std::string& data) {
    auto has_come = [&] {
      bool lost = has_lost(peer);  // first, since a peer may send and then leave
      if (has(tag, peer, rank)) return true;
      if (lost) error = ncclRemoteError;
      return false;
    };
    if (!await(has_come)) return false;
    std::ifstream file(path(tag, peer, rank), std::ios::ate);
    data.resize(file.tellg()), file.seekg(0).read(data.data(), data.size());
    return unlink(path(tag, peer, rank).c_str()), true;
  }

  std::vector<int> everyone() {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  bool take_all(const std::string& tag, Parts& parts) {
    parts.resize(size);
    return std::ranges::all_of(everyone(), [&](int peer) { return take(tag, peer, parts[peer]); });
  }

  bool exchange(const std::string& tag, const std::string& mine, Parts& parts) {  // on the host
    return post(tag, everyone(), mine.data(), mine.size()), take_all(tag, parts);
  }
};

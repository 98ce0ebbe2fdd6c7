#include <string>
#include <utility>

#include "base/error.h"
#include "comm/cluster.h"
#include "comm/link.h"

namespace winnow {
namespace {

class ClusterLink final : public Link {
 public:
  ClusterLink(Cluster& cluster, int peer, Device& device) : cluster_(cluster), peer_(peer), device_(device) {}

  void Send(std::span<const std::span<const std::byte>> arrays) override {
    for (const auto array : arrays) {
      if (array.empty()) continue;
      std::string bytes(array.size(), '\0');
      device_.Download(bytes.data(), array.data(), array.size());
      device_.Synchronize();
      cluster_.Send(peer_, Topic::kTensors, std::move(bytes));
    }
  }

  void Receive(std::span<const std::span<std::byte>> arrays) override {
    for (const auto array : arrays) {
      if (array.empty()) continue;
      const std::string bytes = cluster_.Receive(peer_, Topic::kTensors);
      WINNOW_CHECK(bytes.size() == array.size());
      device_.Upload(array.data(), bytes.data(), bytes.size());
    }
  }

  void Close() override { cluster_.Stop(); }

 private:
  Cluster& cluster_;
  int peer_;
  Device& device_;
};

}  // namespace

std::unique_ptr<Link> OpenClusterLink(Cluster& cluster, int peer, Device& device) {
  return std::make_unique<ClusterLink>(cluster, peer, device);
}

}  // namespace winnow

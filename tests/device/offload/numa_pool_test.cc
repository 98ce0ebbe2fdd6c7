#include "device/offload/numa_pool.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <array>
#include <fstream>
#include <future>
#include <map>
#include <numeric>
#include <set>

#include "support/files.h"

namespace winnow::offload {
namespace {

using testing::ElementsAre;

// Two nodes of four physical cores, with two logical ones each: 0 and 8 are siblings.
class TwoSockets : public testing::Test {
 protected:
  TwoSockets() {
    Write("sys/devices/system/node/online", "0,2\n");
    Write("sys/devices/system/node/node0/cpulist", "0-3,8-11\n");
    Write("sys/devices/system/node/node2/cpulist", "4-7,12-15\n");
    for (const int core : all_) {
      Write(fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", core),
            fmt::format("{},{}\n", core % 8, core % 8 + 8));
    }
  }

  void Write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_.path() / name).parent_path());
    std::ofstream(root_.path() / name) << text;
  }

  // As node:cores for each thread.
  std::vector<std::string> Place(int threads, const std::vector<int>& allowed) const {
    std::vector<std::string> places;
    for (cpu::ThreadPlace& place : cpu::PlaceThreads(threads, allowed, root_.path())) {
      std::ranges::sort(place.cores);
      places.push_back(fmt::format("{}:{}", place.node, fmt::join(place.cores, ",")));
    }
    return places;
  }

  TempFolder root_;
  std::vector<int> all_ = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
};

TEST_F(TwoSockets, EachPhysicalCoreGetsOnePinnedThread) {
  EXPECT_THAT(Place(0, all_), ElementsAre("0:3", "0:2", "0:1", "0:0", "1:7", "1:6", "1:5", "1:4"));
  EXPECT_THAT(Place(4, all_), ElementsAre("0:3", "0:2", "1:7", "1:6"));
}

TEST_F(TwoSockets, WithoutSiblingsOneCoreStaysFree) {
  EXPECT_THAT(Place(0, {4, 5, 14}), ElementsAre("0:14", "0:5"));
  EXPECT_THAT(Place(0, {4}), ElementsAre("0:4"));
}

TEST_F(TwoSockets, UnderAQuotaOrInACrowdThreadsKeepOnlyToTheirNodes) {
  EXPECT_THAT(Place(3, {0, 4}), ElementsAre("0:0", "0:0", "1:4"));
  Write("proc/self/cgroup", "0::/\n");
  Write("sys/fs/cgroup/cpu.max", "300000 100000\n");
  EXPECT_THAT(Place(0, all_), ElementsAre("0:0,1,2,3,8,9,10,11", "1:4,5,6,7,12,13,14,15"));
}

TEST(NumaPool, WithoutStealingANodesTasksStayOnItsThread) {
  NumaPool::Client client(std::make_shared<NumaPool>(std::vector<cpu::ThreadPlace>{{0}, {1}}), [] {});
  std::mutex mutex;
  std::map<std::thread::id, std::set<int>> nodes;
  client.Run(
      std::array{200, 1},
      [&](int node, int /*task*/) {
        std::this_thread::yield();
        const std::scoped_lock lock(mutex);
        nodes[std::this_thread::get_id()].insert(node);
      },
      /*stealing=*/false);
  EXPECT_EQ(nodes.size(), 2);
  for (const auto& [thread, of_thread] : nodes) EXPECT_EQ(of_thread.size(), 1);
}

TEST(NumaPool, ClientsThatComeAndGoEachRunEveryTaskOnce) {
  const auto pool = std::make_shared<NumaPool>(std::vector<cpu::ThreadPlace>{{0}, {0}, {1}});
  const auto use = [&] {
    for (int visit = 0; visit < 5; ++visit) {
      NumaPool::Client client(pool, [] {});
      for (int loop = 0; loop < 24; ++loop) {
        const std::array tasks = {loop % 8, loop % 3};
        std::array<std::array<std::atomic<int>, 8>, 2> runs{};
        client.Run(tasks, [&](int node, int task) { ++runs[node][task]; });
        for (int i = 0; i < 16; ++i) ASSERT_EQ(runs[i / 8][i % 8], i % 8 < tasks[i / 8] ? 1 : 0);
      }
    }
  };
  const auto other = std::async(std::launch::async, use);
  use();
  other.wait();
}

}  // namespace
}  // namespace winnow::offload

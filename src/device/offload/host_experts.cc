#include "device/offload/host_experts.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/stall_timer.h"
#include "device/cpu/gemm_kernels.h"
#include "device/cpu/packed_matrix.h"

namespace winnow::offload {

using cpu::kMaxPanelInputs;
using cpu::kPanelRows;

HostExperts::HostExperts(std::shared_ptr<NumaPool> pool, const OffloadSetup& setup, const PinnedLayout& pinned,
                         std::span<const CacheSlots> caches, std::chrono::duration<double> timeout)
    : mailbox_(*new(pinned.mailbox) Mailbox()),
      operands_(pinned.operands),
      node_jobs_(pool->nodes()),
      node_tasks_(pool->nodes()),
      client_(std::move(pool), [this] { Poll(); }),
      watchdog_([this, timeout](const std::stop_token& stop) { Watch(stop, timeout); }) {
  if (!cpu::HasFusedMultiplyAdd()) throw Error("--cpu-offload-gb needs a CPU with AVX2 or NEON");
  for (const MatrixShape& shape : MatricesOf(setup)) {
    Buffer memory = cpu::MapMemory(Sliced(shape).Bytes());
    const SlicedMatrix weights = Sliced(shape, memory.get());
    // A page comes from the node of the thread that touches it first.
    const auto touch = [&](int expert, int panel) {
      constexpr size_t kPageBytes = 4096;
      std::byte* start = weights.PanelOf(expert, panel).codes;
      for (size_t at = 0; at < weights.panel_bytes; at += kPageBytes) start[at] = {};
    };
    ForPanels(weights, 0, weights.experts, touch, /*local=*/true);
    const WorkDivider divider(weights.experts, weights.slices, caches[matrices_.size()].count);
    matrices_.push_back({std::move(memory), weights, divider});
  }
}

void HostExperts::ForPanels(const SlicedMatrix& matrix, int first_expert, int experts,
                            const std::function<void(int expert, int panel)>& body, bool local) {
  const int nodes = client_.pool().nodes();
  std::vector<int> tasks(nodes);
  for (int slice = 0; slice < matrix.slices; ++slice) tasks[slice % nodes] += experts * matrix.slice_panels;
  const auto visit = [&](int node, int task) {
    const int slice = task / matrix.slice_panels / experts * nodes + node;
    body(first_expert + task / matrix.slice_panels % experts, slice * matrix.slice_panels + task % matrix.slice_panels);
  };
  client_.Run(tasks, visit, /*stealing=*/!local);
}

void HostExperts::Write(const Matrix& matrix, int expert, const HostMatrix& source, Placement placement) {
  WINNOW_CHECK(SourceFits(matrix.shape, expert, source, placement));
  const SlicedMatrix& weights = matrices_.at(matrix.offloaded).weights;
  const int first = placement == Placement::kUp ? weights.Panels() / 2 : 0;
  ForPanels(weights, expert, 1, [&](int /*expert*/, int panel) {
    const int row = (panel - first) * kPanelRows;
    if (row >= 0 && row < source.rows) cpu::PackPanel(weights.PanelOf(expert, panel), source, false, row);
  });
}

// All experts are copies of the first, since a CPU would take minutes to draw a real model's.
void HostExperts::Randomize(const Matrix& matrix, float deviation, uint64_t key) {
  const SlicedMatrix& weights = matrices_.at(matrix.offloaded).weights;
  ForPanels(weights, 0, 1, [&](int /*expert*/, int panel) {
    cpu::RandomizePanel(weights.PanelOf(0, panel), {matrix.shape.encoding, deviation}, key,
                        int64_t{panel} * kPanelRows);
  });
  ForPanels(weights, 1, weights.experts - 1, [&](int expert, int panel) {
    std::memcpy(weights.PanelOf(expert, panel).codes, weights.PanelOf(0, panel).codes, weights.panel_bytes);
  });
}

void HostExperts::Exercise(int index, int first_expert, int experts, int rows) {
  const SlicedMatrix& weights = matrices_.at(index).weights;
  const std::vector<cpu::FloatInputs> zeros(weights.first.cols / cpu::kBlockCols);
  const std::vector inputs(rows, reinterpret_cast<const std::byte*>(zeros.data()));
  ForPanels(weights, first_expert, experts, [&](int expert, int index_of_panel) {
    const cpu::Panel panel = weights.PanelOf(expert, index_of_panel);
    alignas(64) cpu::PanelSums sums[kMaxPanelInputs];
    if (rows > 0) return cpu::MultiplyPrepared(panel, inputs.data(), rows, sums);
    cpu::ReadStream(panel.codes, weights.panel_bytes);
  });
}

// The host keeps the time, since a GPU's clock would run on while the process is suspended.
void HostExperts::Watch(const std::stop_token& stop, std::chrono::duration<double> timeout) {
  std::mutex mutex;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex);
  StallTimer timer;
  for (uint32_t seen = 0;
       !stopped.wait_for(lock, stop, StallTimer::kPollPeriod, [&] { return stop.stop_requested(); });) {
    const uint32_t finished = std::atomic_ref(mailbox_.finished);
    if (std::exchange(seen, finished) != finished || std::atomic_ref(mailbox_.posted) == finished) timer = {};
    if (timer.Elapsed() > timeout) std::atomic_ref(mailbox_.timed_out).store(1);
  }
}

void HostExperts::Poll() {
  const uint32_t posted = std::atomic_ref(mailbox_.posted).load(std::memory_order_acquire);
  uint32_t before = posted - 1;
  if (taken_.load(std::memory_order_relaxed) == before && taken_.compare_exchange_strong(before, posted))
    Answer(posted);
}

void HostExperts::Answer(uint32_t number) {
  const Request& request = mailbox_.request;
  auto& [memory, weights, divider] = matrices_[request.matrix];
  const auto [hits, fetches] = divider.Divide(std::span(mailbox_.chosen, request.choices), mailbox_.work, jobs_);
  std::atomic_ref(mailbox_.planned).store(number, std::memory_order_release);

  const auto slice_bytes = static_cast<int64_t>(weights.SliceBytes());
  cache_bytes_ += hits * slice_bytes;
  fetched_bytes_ += fetches * slice_bytes;
  cpu_bytes_ += std::ssize(jobs_) * slice_bytes;

  const int panels = weights.slice_panels;
  for (std::vector<Job>& jobs : node_jobs_) jobs.clear();
  for (const Job& job : jobs_) node_jobs_[job.slice % node_jobs_.size()].push_back(job);
  std::ranges::transform(node_jobs_, node_tasks_.begin(),
                         [&](const std::vector<Job>& jobs) { return static_cast<int>(jobs.size()) * panels; });
  client_.Start(
      node_tasks_, [this, panels](int node, int task) { Multiply(node_jobs_[node][task / panels], task % panels); },
      [this, number] {
        std::atomic_ref(mailbox_.finished).store(number, std::memory_order_release);
        client_.Expect(-1);
      });
}

// `panel` counts within the job's slice.
void HostExperts::Multiply(const Job& job, int panel) const {
  const Request& request = mailbox_.request;
  const SlicedMatrix& weights = matrices_[request.matrix].weights;
  panel += job.slice * weights.slice_panels;
  for (int done = 0; done < job.count; done += kMaxPanelInputs) {
    const int16_t* choices = mailbox_.work.members + job.first + done;
    const int count = std::min(kMaxPanelInputs, job.count - done);
    const std::byte* inputs[kMaxPanelInputs];
    for (int i = 0; i < count; ++i) {
      inputs[i] = operands_.inputs + choices[i] / request.choices_per_input * cpu::PreparedBytes(weights.first);
    }
    alignas(64) cpu::PanelSums sums[kMaxPanelInputs];
    cpu::MultiplyPrepared(weights.PanelOf(job.expert, panel), inputs, count, sums);
    for (int i = 0; i < count; ++i) {
      std::ranges::copy(sums[i], operands_.sums + (ptrdiff_t{choices[i]} * weights.Panels() + panel) * kPanelRows);
    }
  }
}

}  // namespace winnow::offload

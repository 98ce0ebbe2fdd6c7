#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "base/channel.h"
#include "comm/cluster.h"
#include "comm/link.h"
#include "engine/executor/executor.h"
#include "engine/executor/pipeline_stage.h"

namespace winnow {

// Carries all that moves in a pipeline, whether between threads or between hosts. Steps go down the stages with their
// activations, token masks go straight to the last stage, and its results return to the scheduler on host 0.
//
// Stages are numbered within this host. Any thread may call any method. Those that wait throw Closed after Close.
class PipelineTransport {
 public:
  // `on_report` is called when there is one to take, and `on_failure` if another host has failed.
  PipelineTransport(const Deployment& deployment, std::function<void()> on_report,
                    std::function<void(const std::string&)> on_failure);

  // For activations. They are null before the first stage of all, and after the last.
  Link* LinkInto(int stage) const { return links_[stage].get(); }
  Link* LinkOutOf(int stage) const { return links_[stage + 1].get(); }

  // Starts to receive from the other hosts, if there are any.
  void Listen();

  // The stage after this host's last is the next host's first.
  void SendStep(int stage, StepMessage message);
  StepMessage ReceiveStep(int stage) { return inboxes_[stage].Pop(); }

  void SendMasks(Masks masks);
  Masks ReceiveMasks() { return masks_.Pop(); }

  void SendReport(Report report);
  std::deque<Report> TakeReports() { return reports_.PopAll(); }

  // Tells the other hosts why, and closes.
  void Fail(const std::string& reason);
  void Close();
  // Closes, and waits until no callback can come. It must follow Listen.
  void Join();

 private:
  template <typename Message, typename Take>
  void Listen(int from, Topic topic, Take take);
  void Deliver(Report report);
  int LastHost() const { return cluster_->hosts() - 1; }

  Cluster* const cluster_;  // Null on a lone host.
  const std::function<void()> on_report_;
  const std::function<void(const std::string&)> on_failure_;
  std::vector<std::shared_ptr<Link>> links_;   // [stages + 1]
  std::vector<Channel<StepMessage>> inboxes_;  // [stages]
  Channel<Masks> masks_;
  Channel<Report> reports_;
  std::vector<std::jthread> listeners_;
};

}  // namespace winnow

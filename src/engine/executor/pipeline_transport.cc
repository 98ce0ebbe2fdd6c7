#include "engine/executor/pipeline_transport.h"

#include <numeric>
#include <optional>
#include <utility>

#include "comm/wire.h"

namespace winnow {

PipelineTransport::PipelineTransport(const Deployment& deployment, std::function<void()> on_report,
                                     std::function<void(const std::string&)> on_failure)
    : cluster_(deployment.options.cluster),
      on_report_(std::move(on_report)),
      on_failure_(std::move(on_failure)),
      inboxes_(deployment.options.HostStages()) {
  const EngineOptions& options = deployment.options;
  links_.push_back(deployment.ranks.from_host);
  for (int stage = 1; stage < options.HostStages(); ++stage) {
    const int boundary = deployment.plan.StageLayers(options.FirstStage() + stage).begin;
    const auto row = PipelineStage::RowBytes(deployment.checkpoint.config(), boundary);
    const size_t bytes = std::reduce(row.begin(), row.end()) * deployment.plan.capacity.rows;
    links_.push_back(OpenHostLink(deployment.FirstDeviceOf(stage - 1), deployment.FirstDeviceOf(stage), bytes));
  }
  links_.push_back(deployment.ranks.to_host);
}

template <typename Message, typename Take>
void PipelineTransport::Listen(int from, Topic topic, Take take) {
  listeners_.emplace_back([this, from, topic, take] {
    try {
      for (;;) take(Decode<Message>(cluster_->Receive(from, topic)));
    } catch (const Closed&) {
      if (const std::optional<std::string> failure = cluster_->Failure()) on_failure_(*failure);
      Close();
    } catch (const std::exception& error) {
      on_failure_(error.what());
    }
  });
}

void PipelineTransport::Listen() {
  if (cluster_ == nullptr) return;
  const int host = cluster_->host();
  if (host == 0) Listen<Report>(LastHost(), Topic::kReports, [this](Report report) { Deliver(std::move(report)); });
  if (host > 0)
    Listen<StepMessage>(host - 1, Topic::kSteps, [this](StepMessage message) { SendStep(0, std::move(message)); });
  if (host == LastHost()) Listen<Masks>(0, Topic::kMasks, [this](Masks masks) { masks_.Push(std::move(masks)); });
}

void PipelineTransport::SendStep(int stage, StepMessage message) {
  if (stage == std::ssize(inboxes_)) return cluster_->Send(cluster_->host() + 1, Topic::kSteps, Encode(message));
  inboxes_[stage].Push(std::move(message));
}

void PipelineTransport::SendMasks(Masks masks) {
  if (cluster_ != nullptr) return cluster_->Send(LastHost(), Topic::kMasks, Encode(masks));
  masks_.Push(std::move(masks));
}

void PipelineTransport::SendReport(Report report) {
  if (cluster_ != nullptr) return cluster_->Send(0, Topic::kReports, Encode(report));
  Deliver(std::move(report));
}

void PipelineTransport::Deliver(Report report) {
  reports_.Push(std::move(report));
  on_report_();
}

void PipelineTransport::Fail(const std::string& reason) {
  if (cluster_ != nullptr) cluster_->Fail(reason);
  Close();
}

void PipelineTransport::Close() {
  if (cluster_ != nullptr) cluster_->Stop();
  masks_.Close();
  for (Channel<StepMessage>& inbox : inboxes_) inbox.Close();
  for (const std::shared_ptr<Link>& link : links_) {
    if (link) link->Close();
  }
}

void PipelineTransport::Join() {
  Close();
  listeners_.clear();
}

}  // namespace winnow

#include "cli/commands/supervisor.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <future>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cli/command.h"
#include "server/stats_log.h"

namespace winnow {
namespace {

constexpr std::chrono::milliseconds kPollPeriod{20};
// For open streams to get their errors, and for a health check to see 503.
constexpr std::chrono::seconds kFailureNotice{3};
// For the steps in flight.
constexpr std::chrono::seconds kExitTime{3};

std::atomic<int> signals = 0;

bool IsDone(const std::future<void>& work) { return work.wait_for(kPollPeriod) == std::future_status::ready; }

int LogEnd(const std::optional<std::string>& failure, const char* stopped) {
  ShowStatus("");
  if (failure) {
    LogError("Stopping after a failure: {}", *failure);
  } else {
    LogInfo("{}", stopped);
  }
  return failure ? 1 : 0;
}

void ExitSoon(int status) {
  std::thread([status] {
    std::this_thread::sleep_for(kExitTime);
    _exit(status);
  }).detach();
}

}  // namespace

RunningServer::RunningServer(HttpServer& server, Api& api)
    : server_(server), api_(api), serving_(std::async(std::launch::async, [&] { server.Run(api); })) {}

RunningServer::~RunningServer() { server_.Stop(); }

void RunningServer::Drain() {
  api_.Drain();
  server_.Drain();
}

bool RunningServer::HasStopped() const { return IsDone(serving_); }

void RunningServer::Stop() {
  server_.Stop();
  serving_.get();
}

void Supervisor::TakeSignals() {
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, [](int /*signal*/) { ++signals; });
  std::signal(SIGPIPE, SIG_IGN);  // The server outlives whatever reads its log.
}

void Supervisor::Prepare(const std::function<void()>& work) {
  std::future<void> working = std::async(std::launch::async, work);
  while (!IsDone(working) && signals == 0 && !ClusterHasEnded()) {
  }
  if (signals == 0 && !ClusterHasEnded()) {
    try {
      return working.get();
    } catch (const std::exception& error) {
      if (cluster_ != nullptr) cluster_->Fail(error.what());
      throw;
    }
  }
  if (cluster_ != nullptr) cluster_->Leave();
  _exit(LogEnd(cluster_ != nullptr ? cluster_->Failure() : std::nullopt, "Stopped before the server was ready"));
}

void Supervisor::Serve(RunningServer& server, const Engine& engine, const LogOptions& log,
                       std::chrono::seconds drain_time) {
  StatsLog stats(engine, log.stats_interval);
  bool draining = false;
  std::optional<std::string> failure;
  Clock::time_point deadline = Clock::time_point::max();
  while (!server.HasStopped() && signals < 2 && Clock::now() < deadline) {
    if (log.stats) stats.Tick();
    if (!draining && (signals > 0 || (cluster_ != nullptr && cluster_->IsAskedToStop()))) {
      LogInfo("Open requests have {} s to finish, or until a second signal", drain_time.count());
      server.Drain();
      draining = true;
      deadline = std::min(deadline, Clock::now() + drain_time);
    }
    if (!failure) failure = engine.Failure();
    if (failure) deadline = std::min(deadline, Clock::now() + kFailureNotice);
    if (ClusterHasEnded() && !cluster_->Failure()) break;
  }

  failure = engine.Failure();
  if (cluster_ != nullptr && failure) cluster_->Fail(*failure);
  if (cluster_ != nullptr) cluster_->Stop();
  ExitSoon(LogEnd(failure, "Stopping"));
  server.Stop();
  if (failure) throw ReportedFailure();
}

void Supervisor::Follow() {
  LogInfo("Host {} is ready", cluster_->host());
  for (bool asked = false; signals < 2 && !cluster_->HasEnded(); std::this_thread::sleep_for(kPollPeriod)) {
    if (signals == 0 || std::exchange(asked, true)) continue;
    LogInfo("Asking host 0 to finish its requests and stop");
    cluster_->AskToStop();
  }
  cluster_->Stop();
  ExitSoon(LogEnd(cluster_->Failure(), "Stopping"));
  if (cluster_->Failure()) throw ReportedFailure();
}

}  // namespace winnow

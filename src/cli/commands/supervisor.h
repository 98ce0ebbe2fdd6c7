#pragma once

#include <chrono>
#include <functional>
#include <future>

#include "comm/cluster.h"
#include "engine/engine.h"
#include "server/api.h"
#include "server/http/server.h"

namespace winnow {

// Runs a server on a thread of its own, and stops it at the latest when this is destroyed.
class RunningServer {
 public:
  RunningServer(HttpServer& server, Api& api);
  RunningServer(const RunningServer&) = delete;
  RunningServer& operator=(const RunningServer&) = delete;
  ~RunningServer();

  void Drain();
  // Waits briefly for that.
  bool HasStopped() const;
  // Throws what the server did.
  void Stop();

 private:
  HttpServer& server_;
  Api& api_;
  std::future<void> serving_;
};

// Decides when a server's process ends: at SIGINT or SIGTERM, when the engine fails, or when another host says so.
// Serve and Follow then return, or throw the failure. A process that is still there a few seconds later is ended by
// force, since a rank that has stalled would keep it for ever.
class Supervisor {
 public:
  // From here on, SIGINT and SIGTERM are counted for a Supervisor to act on. It comes before anything slow.
  static void TakeSignals();

  // `cluster` is null on a lone host.
  explicit Supervisor(Cluster* cluster) : cluster_(cluster) {}

  // Runs `work`, unless the process is ended first. There is nothing to finish: a download resumes where it was cut,
  // and the driver frees the GPUs.
  void Prepare(const std::function<void()>& work);

  // After a signal, open requests get `drain_time` to finish, which a second one cuts short.
  void Serve(RunningServer& server, const Engine& engine, const LogOptions& log, std::chrono::seconds drain_time);
  // On the hosts after the first. A signal asks host 0 to stop, and a second one stops all hosts at once.
  void Follow();

 private:
  bool ClusterHasEnded() const { return cluster_ != nullptr && cluster_->HasEnded(); }

  Cluster* cluster_;
};

}  // namespace winnow

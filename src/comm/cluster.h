#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace winnow {

struct ClusterOptions {
  static constexpr const char* kKeyVariable = "WINNOW_CLUSTER_KEY";

  int hosts = 1;
  int host = 0;                       // This one.
  std::string address = "127.0.0.1";  // Where host 0 listens.
  int port = 29501;
  std::optional<std::string> key;  // Required off loopback.
  std::string version;

  std::chrono::milliseconds join_timeout = std::chrono::minutes(10);
  std::chrono::duration<double> stall_timeout = std::chrono::minutes(10);  // For a host that is silent.
};

// Messages from one host to another keep their order within a topic.
enum class Topic : uint8_t { kSetup, kSteps, kMasks, kReports, kTensors };

// The hosts that serve one model, and the messages between them. Host 0 listens and relays, and the others connect to
// it, in any order. The cluster ends for all of them at once: when one stops it or fails, leaves, or falls silent.
// Any thread may call any method.
class Cluster {
 public:
  // Does not wait for the others. Throws Error if the options are unusable.
  explicit Cluster(const ClusterOptions& options);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  int hosts() const;
  int host() const;

  // For when the devices are known, on which the default depends.
  void SetStallTimeout(std::chrono::duration<double> timeout);

  // Never waits. Host 0 may send to a host only once it has received from it, and only then relays to it.
  void Send(int to, Topic topic, std::string bytes);
  // Waits for a message. Throws Closed once the cluster has ended.
  std::string Receive(int from, Topic topic);

  // Only the first end counts.
  void Stop();
  void Fail(const std::string& reason);
  bool HasEnded() const;
  std::optional<std::string> Failure() const;

  // Lets another host ask host 0 to finish its requests and stop.
  void AskToStop();
  bool IsAskedToStop() const;

  // Stops, and waits a moment at most for the others to be told.
  void Leave();

 private:
  class Exchange;
  std::unique_ptr<Exchange> exchange_;
};

}  // namespace winnow

#include "comm/cluster.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/channel.h"
#include "base/error.h"
#include "base/log.h"
#include "base/signals.h"
#include "base/stall_timer.h"
#include "comm/endpoint.h"
#include "comm/header.h"
#include "comm/wire.h"

namespace winnow {
namespace {

using Clock = std::chrono::steady_clock;
using Header = MessageHeader;
using Kind = Header::Kind;

constexpr std::chrono::milliseconds kBeatPeriod{200};
// A host that has hung up may have said why just before.
constexpr std::chrono::milliseconds kLastWords{400};
constexpr size_t kTopics = static_cast<size_t>(Topic::kTensors) + 1;

struct Outgoing {
  Header header;
  std::string body;  // Of kEnd, the failure, if any.
};

}  // namespace

// Its thread alone uses the endpoint and the peers.
class Cluster::Exchange {
 public:
  explicit Exchange(const ClusterOptions& settings)
      : options(settings), mailboxes(settings.hosts), endpoint_(std::in_place, settings) {
    for (int host = 0; host < options.hosts; ++host) {
      if ((host == 0) != IsHead()) peers_.push_back({.host = host});
    }
    if (!IsHead()) LlBuffers(Kind::kHello, 0, Encode(Hello{options.version, options.hosts}));
    thread_ = std::thread([this] { Main(); });
  }

  void LlBuffers(Kind kind, int to, std::string body = {}, Topic topic = Topic::kSetup) {
    const std::scoped_lock lock(mutex_);
    if (end_) return;
    outbox_.push_back({MakeHeader(kind, to, topic), std::move(body)});
    endpoint_->Wake();
  }

  void End(const std::string& failure) {
    const std::scoped_lock lock(mutex_);
    if (end_) return;
    end_ = failure;
    for (auto& topics : mailboxes) std::ranges::for_each(topics, &Channel<std::string>::Close);
    endpoint_->Wake();
  }

  // Empty if the cluster was stopped.
  std::optional<std::string> Ending() const {
    const std::scoped_lock lock(mutex_);
    return end_;
  }

  void Join() {
    std::call_once(joined_, [this] { thread_.join(); });
  }

  const ClusterOptions options;
  std::vector<std::array<Channel<std::string>, kTopics>> mailboxes;  // [hosts]
  std::atomic<bool> asked_to_stop = false;
  std::atomic<StallTimer::Duration> stall_timeout = options.stall_timeout;

 private:
  // A host with which this one has a connection, or is to.
  struct Peer {
    int host = 0;
    StallTimer silence;
    enum : uint8_t { kAwaited, kPresent, kGone } state = kAwaited;
    std::string connection;
  };

  bool IsHead() const { return options.host == 0; }

  Header MakeHeader(Kind kind, int to, Topic topic = Topic::kSetup) const {
    return {kind, topic, static_cast<uint16_t>(options.host), static_cast<uint16_t>(to)};
  }

  void Main() {
    BlockSignals();
    try {
      while (!Ending()) {
        endpoint_->Wait(StallTimer::kPollPeriod);
        SendOutbox();
        while (std::optional<Endpoint::Message> message = endpoint_->Receive()) Take(std::move(*message));
        Watch();
      }
    } catch (const std::exception& error) {
      End(error.what());
    }
    for (const Peer& peer : peers_) {
      if (peer.state == Peer::kPresent || !IsHead()) Transmit({MakeHeader(Kind::kEnd, peer.host), *Ending()});
    }
    endpoint_.reset();
  }

  void SendOutbox() {
    std::unique_lock lock(mutex_);
    std::vector<Outgoing> pending = std::exchange(outbox_, {});
    lock.unlock();
    for (Outgoing& outgoing : pending) Transmit(std::move(outgoing));
  }

  void Transmit(Outgoing outgoing) {
    Peer& peer = IsHead() ? peers_.at(outgoing.header.to - 1) : peers_.front();
    if (endpoint_->Send({peer.connection, Encode(outgoing.header), std::move(outgoing.body)})) return;
    if (std::exchange(peer.state, Peer::kGone) != Peer::kGone) peer.silence = {};
  }

  void Take(Endpoint::Message message) {
    const auto peer = std::ranges::find(peers_, message.connection, &Peer::connection);
    if (peer == peers_.end()) return Admit(message);
    if (peer->state == Peer::kAwaited) peer->state = Peer::kPresent;
    if (peer->state == Peer::kPresent) peer->silence = {};

    const auto header = Decode<Header>(message.header);
    if (header.to != options.host) {
      Transmit({header, std::move(message.body)});
    } else if (header.kind == Kind::kMail) {
      mailboxes.at(header.from).at(static_cast<size_t>(header.topic)).Push(std::move(message.body));
    } else if (header.kind == Kind::kStopRequest) {
      asked_to_stop = true;
    } else if (header.kind == Kind::kEnd) {
      End(message.body);
    }
  }

  // A stranger that is refused does no harm to those that are in.
  void Admit(const Endpoint::Message& message) {
    if (message.header.size() != sizeof(Header)) return;
    const auto header = Decode<Header>(message.header);
    if (header.kind != Kind::kHello) return;
    try {
      const auto hello = Decode<Hello>(message.body);
      if (hello.version != options.version) {
        throw Error("it runs version {}, and host 0 runs {}", hello.version, options.version);
      }
      if (hello.hosts != options.hosts) throw Error("its --nnodes is {}, and host 0's {}", hello.hosts, options.hosts);
      const auto peer = std::ranges::find(peers_, header.from, &Peer::host);
      if (peer == peers_.end() || peer->state != Peer::kAwaited) throw Error("another host has that --node-rank");
      *peer = {header.from, {}, Peer::kPresent, message.connection};
      LogInfo("Host {} has joined", header.from);
    } catch (const Error& error) {
      const std::string refusal = fmt::format("host {} is refused: {}", header.from, error.what());
      LogWarning("A new {}", refusal);
      endpoint_->Send({message.connection, Encode(MakeHeader(Kind::kEnd, header.from)), refusal});
    }
  }

  void Watch() {
    const Clock::time_point now = Clock::now();
    const bool beats = now >= next_beat_;
    if (beats) next_beat_ = now + kBeatPeriod;
    for (Peer& peer : peers_) {
      if (peer.silence.Elapsed() > Patience(peer)) End(WhyLost(peer));
      if (beats && peer.state == Peer::kPresent) Transmit({MakeHeader(Kind::kBeat, peer.host)});
    }
  }

  StallTimer::Duration Patience(const Peer& peer) const {
    if (peer.state == Peer::kPresent) return stall_timeout;
    return peer.state == Peer::kGone ? kLastWords : options.join_timeout;
  }

  std::string WhyLost(const Peer& peer) const {
    const double seconds = Patience(peer).count();
    if (peer.state == Peer::kGone) return fmt::format("host {} has gone", peer.host);
    if (peer.state == Peer::kAwaited) return fmt::format("host {} has not come in {} s", peer.host, seconds);
    return fmt::format("host {} has been silent for {} s, which is the --stall-timeout", peer.host, seconds);
  }

  std::optional<Endpoint> endpoint_;  // Until the others have been told of the end.
  std::vector<Peer> peers_;
  Clock::time_point next_beat_;

  // Guards the members after it.
  mutable std::mutex mutex_;
  std::vector<Outgoing> outbox_;
  std::optional<std::string> end_;

  std::once_flag joined_;
  std::thread thread_;
};

Cluster::Cluster(const ClusterOptions& options) {
  if (options.host >= options.hosts) {
    throw Error("--node-rank is {}, but must be below --nnodes, which is {}", options.host, options.hosts);
  }
  exchange_ = std::make_unique<Exchange>(options);
}

Cluster::~Cluster() { Leave(); }

int Cluster::hosts() const { return exchange_->options.hosts; }

int Cluster::host() const { return exchange_->options.host; }

void Cluster::SetStallTimeout(std::chrono::duration<double> timeout) { exchange_->stall_timeout = timeout; }

void Cluster::Send(int to, Topic topic, std::string bytes) {
  WINNOW_CHECK(to != host());
  exchange_->LlBuffers(Kind::kMail, to, std::move(bytes), topic);
}

std::string Cluster::Receive(int from, Topic topic) {
  return exchange_->mailboxes[from][static_cast<size_t>(topic)].Pop();
}

void Cluster::Stop() { exchange_->End(""); }

void Cluster::Fail(const std::string& reason) { exchange_->End(fmt::format("host {}: {}", host(), reason)); }

bool Cluster::HasEnded() const { return exchange_->Ending().has_value(); }

std::optional<std::string> Cluster::Failure() const {
  const std::optional<std::string> ending = exchange_->Ending();
  return ending == "" ? std::nullopt : ending;
}

void Cluster::AskToStop() { exchange_->LlBuffers(Kind::kStopRequest, 0); }

bool Cluster::IsAskedToStop() const { return exchange_->asked_to_stop; }

void Cluster::Leave() {
  Stop();
  exchange_->Join();
}

}  // namespace winnow

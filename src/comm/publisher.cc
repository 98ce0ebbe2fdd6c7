#include "comm/publisher.h"

#include <boost/endian/buffers.hpp>
#include <zmq_addon.hpp>

#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <iterator>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/signals.h"

namespace winnow {
namespace {

using SequenceNumber = boost::endian::big_int64_buf_t;

constexpr int kFlushMs = 1000;
constexpr int64_t kMaxIncomingBytes = 4096;  // Subscriptions and requests for replay are tiny.

void Attach(zmq::socket_t& socket, const std::string& endpoint, bool listens) {
  socket.set(zmq::sockopt::maxmsgsize, kMaxIncomingBytes);
  socket.set(zmq::sockopt::ipv6, endpoint.find("::") != std::string::npos);
  try {
    listens ? socket.bind(endpoint) : socket.connect(endpoint);
  } catch (const zmq::error_t& error) {
    throw Error("Cannot {} {}: {}", listens ? "listen on" : "connect to", endpoint, error.what());
  }
}

bool IsForListening(const std::string& endpoint) {
  return endpoint.find('*') != std::string::npos || endpoint.find("::") != std::string::npos ||
         endpoint.starts_with("ipc://") || endpoint.starts_with("inproc://");
}

}  // namespace

class Publisher::Sockets {
 public:
  explicit Sockets(const PublisherOptions& options)
      : topic_(options.topic), buffer_steps_(options.replay_endpoint ? options.buffer_steps : 0) {
    subscribers_.set(zmq::sockopt::linger, kFlushMs);
    subscribers_.set(zmq::sockopt::sndhwm, options.hwm);
    Attach(subscribers_, options.endpoint, options.listens || IsForListening(options.endpoint));
    if (!options.replay_endpoint) return;
    replays_.set(zmq::sockopt::linger, 0);
    replays_.set(zmq::sockopt::sndhwm, 2 * (options.buffer_steps + 1));
    Attach(replays_, *options.replay_endpoint, /*listens=*/true);
    replayer_ = std::jthread([this] { ServeReplays(); });
  }

  ~Sockets() { context_.shutdown(); }

  void Send(std::string payload) {
    const auto message = std::make_shared<const Message>(Message{SequenceNumber(sent_++), std::move(payload)});
    zmq::send_multipart(subscribers_,
                        std::array{zmq::buffer(topic_), message->Number(), zmq::buffer(message->payload)});
    const std::scoped_lock lock(mutex_);
    recent_.push_back(message);
    if (recent_.size() > buffer_steps_) recent_.pop_front();
  }

 private:
  struct Message {
    SequenceNumber number;
    std::string payload;

    zmq::const_buffer Number() const { return {number.data(), sizeof(number)}; }
  };

  // A request is the number of the first message that is wanted. The answer ends with the number -1.
  void ServeReplays() try {
    BlockSignals();
    for (;;) {
      std::vector<zmq::message_t> frames;
      std::ignore = zmq::recv_multipart(replays_, std::back_inserter(frames));
      SequenceNumber first(0);
      if (frames.size() != 3 || frames[2].size() != sizeof(first)) continue;
      std::memcpy(first.data(), frames[2].data(), sizeof(first));
      const auto answer = [&](const std::string& topic, const Message& message) {
        zmq::send_multipart(replays_,
                            std::array{zmq::const_buffer(frames[0].data(), frames[0].size()), zmq::const_buffer(),
                                       zmq::buffer(topic), message.Number(), zmq::buffer(message.payload)});
      };
      for (const auto& message : Recent()) {
        if (message->number.value() >= first.value()) answer(topic_, *message);
      }
      answer("", {SequenceNumber(-1), ""});
    }
  } catch (const zmq::error_t& error) {
    if (error.num() != ETERM) LogWarning("Events are no longer replayed: {}", error.what());
  }

  std::deque<std::shared_ptr<const Message>> Recent() {
    const std::scoped_lock lock(mutex_);
    return recent_;
  }

  const std::string topic_;
  const size_t buffer_steps_;
  int64_t sent_ = 0;
  std::mutex mutex_;
  std::deque<std::shared_ptr<const Message>> recent_;

  zmq::context_t context_;
  zmq::socket_t subscribers_{context_, zmq::socket_type::pub};
  zmq::socket_t replays_{context_, zmq::socket_type::router};
  std::jthread replayer_;
};

Publisher::Publisher(const PublisherOptions& options) : sockets_(std::make_unique<Sockets>(options)) {}

Publisher::~Publisher() = default;

void Publisher::Send(std::string payload) { sockets_->Send(std::move(payload)); }

}  // namespace winnow

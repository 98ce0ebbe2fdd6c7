#include "comm/endpoint.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <openssl/sha.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <zmq_addon.hpp>

#include <array>
#include <cstring>
#include <iterator>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/log.h"

namespace winnow {
namespace {

constexpr size_t kLeastKeyLength = 32;  // Whoever has seen a handshake can try keys at leisure.
constexpr int kLingerMs = 1000;
constexpr int kHandshakeFailures =
    ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL | ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH;

// In Z85.
struct KeyPair {
  KeyPair(const std::string& shared_key, std::string_view role) {
    const std::string text = fmt::format("winnow {} {}", role, shared_key);
    std::array<uint8_t, SHA256_DIGEST_LENGTH> digest{};
    SHA256(reinterpret_cast<const uint8_t*>(text.data()), text.size(), digest.data());
    zmq_z85_encode(secret.data(), digest.data(), digest.size());
    if (zmq_curve_public(open.data(), secret.data()) != 0) throw Error("This ZeroMQ was built without CURVE");
  }

  std::string secret = std::string(40, '\0');
  std::string open = std::string(40, '\0');
};

// A name may come to mean another address, so only "localhost" counts.
bool IsLoopback(const std::string& address) {
  in_addr number{};
  if (inet_pton(AF_INET, address.c_str(), &number) == 1) return ntohl(number.s_addr) >> 24 == IN_LOOPBACKNET;
  return address == "localhost" || address == "::1";
}

void CheckKey(const ClusterOptions& options) {
  constexpr const char* kAdvice = "Give every host the same one, such as the output of `openssl rand -hex 32`";
  if (options.key && options.key->size() < kLeastKeyLength) {
    throw Error("{} must have at least {} characters. {}", ClusterOptions::kKeyVariable, kLeastKeyLength, kAdvice);
  }
  if (!options.key && !IsLoopback(options.address)) {
    throw Error("--master-addr {} is not on loopback, so the hosts need a key in {}. {}", options.address,
                ClusterOptions::kKeyVariable, kAdvice);
  }
}

bool IsIpv6(const std::string& address) { return address.find(':') != std::string::npos; }

std::string Url(const std::string& address, int port) {
  return fmt::format("tcp://{}:{}", IsIpv6(address) ? "[" + address + "]" : address, port);
}

// ZeroMQ looks a name up to connect, but not to listen. Both take it to mean IPv4.
std::string Resolve(const std::string& address) {
  if (IsIpv6(address)) return address;
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(address.c_str(), nullptr, &hints, &found); status != 0) {
    throw Error("Cannot look up --master-addr {}: {}", address, gai_strerror(status));
  }
  std::array<char, INET_ADDRSTRLEN> text{};
  inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(found->ai_addr)->sin_addr, text.data(), text.size());
  freeaddrinfo(found);
  return text.data();
}

// Empty if there is no message.
std::vector<zmq::message_t> TakeFrames(zmq::socket_t& socket) {
  std::vector<zmq::message_t> frames;
  std::ignore = zmq::recv_multipart(socket, std::back_inserter(frames), zmq::recv_flags::dontwait);
  return frames;
}

}  // namespace

class Endpoint::Sockets {
 public:
  explicit Sockets(const ClusterOptions& options)
      : listens_(options.host == 0),
        url_(Url(listens_ ? Resolve(options.address) : options.address, options.port)),
        socket_(context_, listens_ ? zmq::socket_type::router : zmq::socket_type::dealer) {
    socket_.set(zmq::sockopt::linger, kLingerMs);
    socket_.set(zmq::sockopt::ipv6, IsIpv6(options.address));
    socket_.set(zmq::sockopt::sndhwm, 0);  // The scheduler bounds what is in flight.
    socket_.set(zmq::sockopt::rcvhwm, 0);
    constexpr const char* kEvents = "inproc://events";
    zmq_socket_monitor(socket_.handle(), kEvents, kHandshakeFailures | ZMQ_EVENT_DISCONNECTED);
    events_.connect(kEvents);
    if (listens_) {
      Listen(options.key);
    } else {
      Connect(options.key);
    }
    bell_ = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (bell_ < 0) throw Error("Cannot create an eventfd: {}", std::strerror(errno));
  }

  ~Sockets() {
    zmq_socket_monitor(socket_.handle(), nullptr, 0);  // An event that nobody takes would block ZeroMQ's thread.
    close(bell_);
  }

  void Wait(std::chrono::milliseconds longest) {
    std::array<zmq::pollitem_t, 4> items{{{socket_.handle(), 0, ZMQ_POLLIN},
                                          {events_.handle(), 0, ZMQ_POLLIN},
                                          {gate_.handle(), 0, ZMQ_POLLIN},
                                          {nullptr, bell_, ZMQ_POLLIN}}};
    zmq::poll(items, longest);
    if (items[1].revents != 0) TakeEvent();
    if (items[2].revents != 0) AnswerGate();
    eventfd_t rings = 0;
    if (items[3].revents != 0) eventfd_read(bell_, &rings);
  }

  void Wake() const { eventfd_write(bell_, 1); }

  bool Send(const Message& message) {
    if (lost_) return false;
    try {
      if (listens_) socket_.send(zmq::buffer(message.connection), zmq::send_flags::sndmore);
    } catch (const zmq::error_t& error) {
      if (error.num() == EHOSTUNREACH) return false;
      throw;
    }
    return socket_.send(zmq::buffer(message.header), zmq::send_flags::sndmore | zmq::send_flags::dontwait) &&
           socket_.send(zmq::buffer(message.body), zmq::send_flags::dontwait);
  }

  std::optional<Message> Receive() {
    const size_t header = listens_ ? 1 : 0;
    for (std::vector<zmq::message_t> frames; !(frames = TakeFrames(socket_)).empty();) {
      if (frames.size() != header + 2) continue;
      return Message{listens_ ? frames.front().to_string() : "", frames[header].to_string(), frames.back().to_string()};
    }
    return std::nullopt;
  }

 private:
  void Listen(const std::optional<std::string>& key) {
    socket_.set(zmq::sockopt::router_mandatory, true);
    if (key) {
      gate_.bind("inproc://zeromq.zap.01");
      guest_key_ = KeyPair(*key, "client").open;
      socket_.set(zmq::sockopt::curve_server, true);
      socket_.set(zmq::sockopt::curve_secretkey, KeyPair(*key, "server").secret);
    }
    try {
      socket_.bind(url_);
    } catch (const zmq::error_t& error) {
      throw Error("Cannot wait for the other hosts at {}: {}. Choose another --master-addr or --master-port", url_,
                  error.what());
    }
    LogInfo("Waiting for the other hosts at {}", url_);
  }

  void Connect(const std::optional<std::string>& key) {
    if (key) {
      const KeyPair own(*key, "client");
      socket_.set(zmq::sockopt::curve_serverkey, KeyPair(*key, "server").open);
      socket_.set(zmq::sockopt::curve_publickey, own.open);
      socket_.set(zmq::sockopt::curve_secretkey, own.secret);
    }
    try {
      socket_.connect(url_);
    } catch (const zmq::error_t& error) {
      throw Error("Cannot use --master-addr for {}: {}", url_, error.what());
    }
    LogInfo("Waiting for host 0 at {}", url_);
  }

  // ZeroMQ would connect again, but messages may have been lost.
  void TakeEvent() {
    const std::vector<zmq::message_t> frames = TakeFrames(events_);
    if (frames.empty()) return;
    uint16_t event = 0;
    std::memcpy(&event, frames.front().data(), sizeof(event));
    if (event == ZMQ_EVENT_DISCONNECTED) {
      lost_ = !listens_;
    } else if (listens_) {
      LogWarning("A connection to {} was refused. It may have another {}", url_, ClusterOptions::kKeyVariable);
    } else if (!lost_) {
      throw Error("the handshake with {} failed. Host 0 must be there, with the same {}", url_,
                  ClusterOptions::kKeyVariable);
    }
  }

  // ZeroMQ asks here whether a client's public key may enter: RFC 27.
  void AnswerGate() {
    const std::vector<zmq::message_t> request = TakeFrames(gate_);
    if (request.empty()) return;
    std::string offered(guest_key_.size(), '\0');
    if (request.back().size() == SHA256_DIGEST_LENGTH) {
      zmq_z85_encode(offered.data(), request.back().data<uint8_t>(), request.back().size());
    }
    const std::array<std::string, 6> reply{"1.0", request.at(1).to_string(), offered == guest_key_ ? "200" : "400"};
    for (const std::string& frame : reply) {
      gate_.send(zmq::buffer(frame), &frame == &reply.back() ? zmq::send_flags::none : zmq::send_flags::sndmore);
    }
  }

  const bool listens_;
  const std::string url_;
  std::string guest_key_;
  bool lost_ = false;  // The connection to host 0.
  int bell_ = -1;

  zmq::context_t context_;
  zmq::socket_t events_{context_, zmq::socket_type::pair};
  zmq::socket_t gate_{context_, zmq::socket_type::rep};
  zmq::socket_t socket_;
};

Endpoint::Endpoint(const ClusterOptions& options) {
  CheckKey(options);
  sockets_ = std::make_unique<Sockets>(options);
}

Endpoint::~Endpoint() = default;

void Endpoint::Wait(std::chrono::milliseconds longest) { sockets_->Wait(longest); }

void Endpoint::Wake() { sockets_->Wake(); }

bool Endpoint::Send(const Message& message) { return sockets_->Send(message); }

std::optional<Endpoint::Message> Endpoint::Receive() { return sockets_->Receive(); }

}  // namespace winnow

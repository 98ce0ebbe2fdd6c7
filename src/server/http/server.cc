// The only file that sees Asio and Beast, which are slow to compile.
#include "server/http/server.h"

#include <malloc.h>
#include <poll.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <new>
#include <sstream>
#include <thread>
#include <type_traits>
#include <unordered_set>
#include <utility>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/read_size.hpp>
#include <boost/beast/http.hpp>

#include "base/ascii.h"
#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "base/stall_timer.h"
#include "server/request_log.h"

namespace winnow {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::awaitable;
using asio::use_awaitable;
using asio::ip::tcp;
using boost::beast::read_size;
using boost::system::error_code;
using boost::system::system_error;

constexpr uint64_t kMaxBodyBytes = uint64_t{64} << 20;  // A prompt of a million tokens takes about 8 MB.
constexpr uint64_t kMaxHeldBytes = 8 * kMaxBodyBytes;   // Of the bodies that are arriving, being read or leaving.
constexpr uint32_t kMaxHeaderBytes = uint32_t{64} << 10;
constexpr uint64_t kPieceBytes = uint64_t{64} << 10;  // Each piece of a body must pass within the idle timeout.
constexpr size_t kReadAheadBytes = size_t{16} << 10;
static_assert(kPieceBytes <= kMaxHeaderBytes, "The input buffer must hold a piece.");
constexpr auto kAcceptPause = std::chrono::milliseconds(100);
constexpr auto kInterruptTime = std::chrono::seconds(1);  // For clients to take their errors.
constexpr auto kSweepPeriod = std::chrono::milliseconds(100);

// Beast's own body reserves the length that a client announces, before any of it has come.
struct GrowingBody : http::string_body {
  struct reader : http::string_body::reader {
    using http::string_body::reader::reader;
    static void init(const boost::optional<uint64_t>& /*length*/, error_code& error) { error = {}; }

    // An exception here would be outside the connection's coroutine, and end the server.
    size_t put(const auto& bytes, error_code& error) try {
      return http::string_body::reader::put(bytes, error);
    } catch (const std::bad_alloc&) {
      error = http::error::bad_alloc;
      return 0;
    }
  };
};

using RequestParser = http::request_parser<GrowingBody>;

void LogFailure(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const system_error&) {  // NOLINT(bugprone-empty-catch): the client has gone, as clients do.
  } catch (const std::exception& error) {
    LogError("A connection failed: {}", error.what());
  }
}

void CopyHead(const http::request_header<>& head, HttpRequest& request) {
  const std::string_view target = head.target();
  request.method = head.method() == http::verb::head ? "GET" : std::string_view(head.method_string());
  request.path = target.substr(0, target.find('?'));
  for (const auto& field : head) request.headers[AsciiLower(field.name_string())] = field.value();
}

std::string ToText(const http::response<http::empty_body>& head) {
  std::ostringstream text;
  text << head.base();
  return std::move(text).str();
}

template <typename Work>
awaitable<std::invoke_result_t<Work&>> Invoke(Work& work) {
  co_return work();
}

// Reading a request takes time in proportion to its body, and up to 50 times as much memory. So bodies wait only behind
// others of about their size, and few large ones are read at once. Replies wait behind none.
struct Workers {
  static constexpr size_t kSmallBytes = size_t{64} << 10;
  static constexpr size_t kMediumBytes = size_t{1} << 20;
  static constexpr size_t kLargeBytes = size_t{8} << 20;

  asio::thread_pool& ForBody(size_t bytes) {
    if (bytes <= kMediumBytes) return bytes <= kSmallBytes ? small : medium;
    return bytes <= kLargeBytes ? large : huge;
  }

  const unsigned threads = std::clamp(std::thread::hardware_concurrency(), 4U, 8U);
  asio::thread_pool small{threads};
  asio::thread_pool medium{threads};
  asio::thread_pool large{2};
  asio::thread_pool huge{1};
  asio::thread_pool replies{threads};
};

// What all connections share.
struct Service {
  HttpHandler& handler;
  Workers& workers;
  asio::ssl::context* tls;  // Null for plain HTTP.
  std::chrono::seconds idle_timeout;
  std::chrono::seconds keep_alive_interval;
  uint64_t held_bytes = 0;
  bool worked = false;  // Since free memory was last returned to the system.
};

// One client's socket. Its methods run on the network thread.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, Service& service)
      : socket_(std::move(socket)), alarm_(socket_.get_executor()), service_(service), handler_(service.handler) {
    if (service.tls != nullptr) tls_.emplace(socket_, *service.tls);
  }

  awaitable<void> Serve() {
    socket_.set_option(tcp::no_delay(true));
    socket_.non_blocking(true);
    if (tls_) {
      AwaitClient();
      co_await tls_->async_handshake(asio::ssl::stream_base::server, use_awaitable);
    }
    do {
      HttpRequest request;
      std::optional<HttpResponse> refusal = co_await Read(request);
      if (refusal) co_return co_await Dismiss(std::move(*refusal));
      answering_ = true;
      co_await Answer(std::move(request));
      record_.reset();
      answering_ = false;
    } while (keep_alive_ && socket_.is_open());
    co_await EndTls();
  }

  bool answering() const { return answering_; }

  void Hold(uint64_t bytes) { service_.held_bytes += bytes - std::exchange(held_bytes_, bytes); }

  void CloseWhenIdle() {
    keep_alive_ = false;
    if (!answering_) Close();
  }

  void Interrupt() {
    interrupted_ = true;
    CloseWhenIdle();
    Wake();
  }

  // What a TLS client sends cannot be read ahead while a write is under way, so its hang-up is polled for.
  void CheckTlsHangUp() {
    if (!tls_ || !watching_ || !socket_.is_open()) return;
    pollfd watched{.fd = socket_.native_handle(), .events = POLLRDHUP};
    if (poll(&watched, 1, 0) > 0) Close();
  }

  // A read is only cancelled at first, so that the client can be told why.
  void EnforceDeadline() {
    if (!waiting_ || waiting_->Elapsed() < service_.idle_timeout || !socket_.is_open()) return;
    if (answering_ || std::exchange(timed_out_, true)) return Close();
    socket_.cancel();
  }

  void Close() {
    hang_up_.request_stop();
    error_code ignored;
    socket_.close(ignored);  // NOLINT(bugprone-unused-return-value): it returns `ignored`.
    alarm_.cancel();
  }

 private:
  // Starts an operation on the socket, or on TLS over it.
  auto OnStream(const auto& start) { return tls_ ? start(*tls_) : start(socket_); }

  awaitable<size_t> WriteAll(asio::const_buffer bytes) {
    return OnStream([&](auto& stream) { return asio::async_write(stream, bytes, use_awaitable); });
  }

  // Sends TLS's notice of the end, without waiting for the client's.
  awaitable<void> EndTls() {
    if (!tls_ || !socket_.is_open()) co_return;
    SSL_set_shutdown(tls_->native_handle(), SSL_RECEIVED_SHUTDOWN);
    AwaitClient();
    co_await tls_->async_shutdown(use_awaitable);
  }

  void AwaitClient() {
    waiting_.emplace();
    timed_out_ = false;
  }

  // Beast's own limit overlooks the fields that it has already taken from the buffer.
  awaitable<error_code> ReadHead(RequestParser& parser) {
    error_code error;
    for (size_t taken = 0; !error;) {
      const size_t used = parser.put(input_.data(), error);
      input_.consume(used);
      taken += used;
      const bool unfinished = error == http::error::need_more;
      if (taken + (unfinished ? input_.size() + 1 : 0) > kMaxHeaderBytes) co_return http::error::header_limit;
      if (!unfinished) break;
      const auto room = input_.prepare(read_size(input_, kPieceBytes));
      const auto read = [&](auto& stream) {
        return stream.async_read_some(room, asio::redirect_error(use_awaitable, error));
      };
      input_.commit(co_await OnStream(read));
    }
    co_return error;
  }

  // Returns the response to a request that cannot be read. Throws if the client has gone.
  awaitable<std::optional<HttpResponse>> Read(HttpRequest& request) {
    RequestParser parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(kMaxBodyBytes);
    auto& message = parser.get();
    keep_alive_ = false;

    AwaitClient();
    error_code error = co_await ReadHead(parser);
    CopyHead(message, request);
    if (!parser.got_some()) throw system_error(error);
    headers_ = handler_.Begin(request);
    record_ = request.record;
    head_only_ = message.method() == http::verb::head;
    if (auto refusal = error ? std::nullopt : handler_.Screen(request)) co_return refusal;
    if (!error && boost::beast::iequals(message[http::field::expect], "100-continue")) {
      constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
      co_await WriteAll(asio::buffer(kContinue));
    }
    for (uint64_t next_piece = 0; !error && !parser.is_done();) {
      if (held_bytes_ >= next_piece) {
        next_piece = held_bytes_ + kPieceBytes;
        AwaitClient();
      }
      // Beast reads as much as the buffer has room for, which would otherwise stay at 512 bytes.
      input_.reserve(std::min(parser.content_length().value_or(kPieceBytes), kPieceBytes));
      const auto read = [&](auto& stream) {
        return http::async_read_some(stream, input_, parser, asio::redirect_error(use_awaitable, error));
      };
      co_await OnStream(read);
      Hold(message.body().size());
      if (error == http::error::bad_alloc || (service_.held_bytes > kMaxHeldBytes && held_bytes_ > kPieceBytes)) {
        co_return handler_.Refuse(request, 503, "Too many large requests and replies are under way. Try again.");
      }
    }
    waiting_.reset();

    if (error && timed_out_) {
      co_return handler_.Refuse(request, 408,
                                fmt::format("The request has stopped arriving for {} s, which is the --idle-timeout.",
                                            service_.idle_timeout.count()));
    }
    if (error == http::error::body_limit) {
      co_return handler_.Refuse(request, 413, fmt::format("The request's body is over {} MiB.", kMaxBodyBytes >> 20));
    }
    if (error == http::error::header_limit || error == http::error::buffer_overflow) {
      co_return handler_.Refuse(request, 431,
                                fmt::format("The request's headers are over {} KiB.", kMaxHeaderBytes >> 10));
    }
    if (error) {
      const bool malformed = error.category() == make_error_code(http::error::bad_method).category() &&
                             error != http::error::end_of_stream && error != http::error::partial_message;
      if (!malformed) throw system_error(error);
      co_return handler_.Refuse(request, 400, fmt::format("The request is not valid HTTP: {}.", error.message()));
    }

    version_ = message.version();
    keep_alive_ = message.keep_alive();
    request.body = std::move(message.body());
    co_return std::nullopt;
  }

  // Closing with input unread would reset the connection, and a client that is still sending would lose the response.
  awaitable<void> Dismiss(HttpResponse refusal) {
    co_await Write(std::move(refusal));
    record_.reset();
    co_await EndTls();
    socket_.shutdown(tcp::socket::shutdown_send);
    AwaitClient();
    for (;;) {
      input_.clear();
      co_await socket_.async_read_some(input_.prepare(kPieceBytes), use_awaitable);  // Throws at the end.
    }
  }

  awaitable<void> Answer(HttpRequest request) {
    const std::function<void()> wake = [connection = weak_from_this(), executor = socket_.get_executor()] {
      asio::post(executor, [connection] {
        if (const auto self = connection.lock()) self->Wake();
      });
    };
    const size_t bytes = request.body.size();
    request.hang_up = hang_up_.get_token();
    if (bytes > 0) StartWatching();
    auto handle = [&] { return handler_.Handle(std::exchange(request, {}), wake); };
    HttpReply reply;
    if (bytes == 0) {
      reply = handle();
    } else {
      service_.worked = true;
      reply = co_await RunOn(service_.workers.ForBody(bytes), handle);
    }
    Hold(0);

    if (!std::holds_alternative<HttpResponse>(reply)) StartWatching();
    while (auto* deferred = std::get_if<std::unique_ptr<DeferredResponse>>(&reply)) {
      if (!socket_.is_open()) co_return;
      auto poll = [deferred, interrupted = interrupted_] {
        std::optional<HttpReply> ready = (*deferred)->Poll();
        if (!ready && interrupted) ready = (*deferred)->Interrupt();
        return ready;
      };
      std::optional<HttpReply> next = co_await RunOn(service_.workers.replies, poll);
      if (next) {
        reply = std::move(*next);
      } else {
        co_await Sleep();
      }
    }
    if (auto* stream = std::get_if<std::unique_ptr<EventStream>>(&reply)) {
      // An event may repeat much of its request.
      co_await Write(**stream, /*on_worker=*/bytes > Workers::kMediumBytes);
    } else {
      co_await Write(std::move(std::get<HttpResponse>(reply)));
    }
    if (std::exchange(watching_, false) && socket_.is_open()) socket_.cancel();
  }

  // Without a `length` the body comes in chunks. An HTTP/1.0 proxy then learns of its end when the connection closes.
  http::response<http::empty_body> Head(int status, std::string_view content_type, std::optional<size_t> length) {
    http::response<http::empty_body> head;
    record_->set_status(status);
    head.version(version_);
    head.result(status);
    head.set(http::field::content_type, content_type);
    for (const auto& [name, value] : headers_) head.set(name, value);
    chunked_ = !length && version_ >= 11;
    keep_alive_ = keep_alive_ && (length || chunked_);
    head.keep_alive(keep_alive_);
    length ? head.content_length(*length) : head.chunked(chunked_);
    return head;
  }

  awaitable<void> Write(HttpResponse response) {
    const auto length = response.more ? std::nullopt : std::optional(response.body.size());
    std::string head = ToText(Head(response.status, response.content_type, length));
    if (head_only_) co_return co_await Send(std::move(head));
    co_await Send(std::move(Frame(std::move(response.body), /*last=*/!response.more).insert(0, head)));
    auto next = [&] {
      std::string piece;
      response.more(piece);
      return piece;
    };
    for (bool more = response.more != nullptr; more;) {
      std::string piece = co_await RunOn(service_.workers.replies, next);
      more = !piece.empty();
      co_await Send(Frame(std::move(piece), /*last=*/!more));
    }
  }

  awaitable<void> Write(EventStream& stream, bool on_worker) {
    auto head = Head(200, "text/event-stream; charset=utf-8", std::nullopt);
    head.set(http::field::cache_control, "no-cache");
    co_await Send(ToText(head));

    const auto next_keep_alive = [interval = service_.keep_alive_interval] {
      return interval.count() > 0 ? Clock::now() + interval : Clock::time_point::max();
    };
    Clock::time_point keep_alive_due = next_keep_alive();
    std::string events;
    auto poll = [&] {
      const bool more = stream.Poll(events);
      if (!more || !events.empty() || Clock::now() < keep_alive_due) return more;
      stream.KeepAlive();
      return stream.Poll(events);
    };
    for (bool more = true; more && socket_.is_open();) {
      if (interrupted_) stream.Interrupt();
      if (on_worker) {
        more = co_await RunOn(service_.workers.replies, poll);
      } else {
        more = poll();
      }
      if (more && events.empty()) {
        co_await Sleep(keep_alive_due);
      } else {
        co_await Send(Frame(std::exchange(events, {}), /*last=*/!more));
        keep_alive_due = next_keep_alive();
      }
    }
  }

  std::string Frame(std::string piece, bool last) const {
    if (chunked_ && !piece.empty()) piece = fmt::format("{:x}\r\n{}\r\n", piece.size(), piece);
    if (chunked_ && last) piece += "0\r\n\r\n";
    return piece;
  }

  // Other connections get a turn after each piece.
  awaitable<void> Send(std::string bytes) {
    Hold(bytes.size());
    for (size_t sent = 0; sent < bytes.size(); sent += kPieceBytes) {
      AwaitClient();
      co_await WriteAll(asio::buffer(asio::buffer(bytes) + sent, kPieceBytes));
    }
    waiting_.reset();
    Hold(0);
  }

  void StartWatching() {
    if (!std::exchange(watching_, true) && !tls_) WatchForHangUp();
  }

  // A write would reveal a hang-up too, but nothing is written during a prefill, or before a whole response is ready.
  void WatchForHangUp() {
    socket_.async_wait(tcp::socket::wait_read, [connection = weak_from_this()](error_code error) {
      const auto self = connection.lock();
      if (error || !self || !self->watching_) return;
      const auto room = self->input_.prepare(read_size(self->input_, kReadAheadBytes));
      self->input_.commit(self->socket_.read_some(room, error));
      if (error && error != asio::error::would_block) return self->Close();
      if (self->input_.size() < kReadAheadBytes) self->WatchForHangUp();  // What came is the client's next request.
    });
  }

  void Wake() {
    woken_ = true;
    alarm_.cancel();
  }

  // Until the reply is woken or the connection closed, but no longer than `until`.
  awaitable<void> Sleep(Clock::time_point until = Clock::time_point::max()) {
    if (!woken_ && socket_.is_open()) {
      error_code cancelled;
      alarm_.expires_at(until);
      co_await alarm_.async_wait(asio::redirect_error(use_awaitable, cancelled));
    }
    woken_ = false;
  }

  template <typename Work>
  static awaitable<std::invoke_result_t<Work&>> RunOn(asio::thread_pool& pool, Work& work) {
    return asio::co_spawn(pool, Invoke(work), use_awaitable);
  }

  tcp::socket socket_;
  std::optional<asio::ssl::stream<tcp::socket&>> tls_;
  asio::steady_timer alarm_;  // Cancelling it ends a Sleep.
  Service& service_;
  HttpHandler& handler_;
  boost::beast::flat_buffer input_{kMaxHeaderBytes};  // Which bounds a chunked body's extensions and trailers.
  std::optional<StallTimer> waiting_;                 // For the read or the write that is under way.
  std::stop_source hang_up_;
  bool timed_out_ = false;
  bool interrupted_ = false;

  // Of the request being answered.
  std::shared_ptr<RequestRecord> record_;
  HttpHeaders headers_;  // For the response.
  uint64_t held_bytes_ = 0;
  unsigned version_ = 11;
  bool answering_ = false;
  bool keep_alive_ = false;
  bool head_only_ = false;
  bool chunked_ = false;
  bool watching_ = false;
  bool woken_ = false;
};

}  // namespace

class HttpServer::Listener {
 public:
  Listener(const std::string& host, int port, const TlsOptions& tls, std::chrono::seconds idle_timeout,
           std::chrono::seconds keep_alive_interval)
      : idle_timeout_(idle_timeout), keep_alive_interval_(keep_alive_interval) {
    if (TlsContext context = MakeTlsContext(tls)) tls_.emplace(context.release());
    try {
      const tcp::endpoint endpoint = *tcp::resolver(network_).resolve(host, std::to_string(port)).begin();
      acceptor_.open(endpoint.protocol());
      acceptor_.set_option(tcp::acceptor::reuse_address(true));  // To get past a predecessor's closing connections.
      acceptor_.bind(endpoint);
      acceptor_.listen();
      endpoint_ = acceptor_.local_endpoint();
    } catch (const system_error& error) {
      throw Error("Cannot listen on {} port {}: {}. Choose another --host or --port.", host, port,
                  error.code().message());
    }
  }

  bool IsOnLoopback() const { return endpoint_.address().is_loopback(); }

  std::string Url() const {
    const std::string address = endpoint_.address().to_string();
    return fmt::format("{}://{}:{}", tls_ ? "https" : "http",
                       endpoint_.address().is_v6() ? "[" + address + "]" : address, endpoint_.port());
  }

  void Run(HttpHandler& handler) {
    RaiseOpenFileLimit();
    Service service{handler, workers_, tls_ ? &*tls_ : nullptr, idle_timeout_, keep_alive_interval_};
    asio::co_spawn(network_, Accept(service), LogFailure);
    asio::co_spawn(network_, Sweep(service), LogFailure);
    network_.run();
  }

  void Drain() {
    asio::post(network_, [this] {
      for (const auto& connection : connections_) connection->CloseWhenIdle();
      awaited_ = connections_;
      StopIfDrained();
    });
  }

  void Stop() {
    asio::post(network_, [this] { Interrupt(); });
  }

 private:
  void StopIfDrained() {
    if (awaited_ && awaited_->empty()) Interrupt();
  }

  void Interrupt() {
    if (!acceptor_.is_open()) return;
    acceptor_.close();
    closing_time_ = Clock::now() + kInterruptTime;
    for (const auto& connection : connections_) connection->Interrupt();
  }

  awaitable<void> Accept(Service& service) {
    while (acceptor_.is_open()) {
      error_code error;
      tcp::socket socket = co_await acceptor_.async_accept(asio::redirect_error(use_awaitable, error));
      if (!acceptor_.is_open()) break;
      if (error) {
        LogWarning("Cannot accept a connection: {}", error.message());
        asio::steady_timer pause(network_, kAcceptPause);
        co_await pause.async_wait(use_awaitable);
        continue;
      }
      Open(std::make_shared<Connection>(std::move(socket), service));
    }
  }

  // One timer for all costs a stream nothing for each token.
  awaitable<void> Sweep(Service& service) {
    asio::steady_timer timer(network_);
    while (acceptor_.is_open() || !connections_.empty()) {
      const bool is_closing = Clock::now() >= closing_time_;
      for (const auto& connection : connections_) {
        connection->CheckTlsHangUp();
        is_closing ? connection->Close() : connection->EnforceDeadline();
      }
      // Otherwise each thread's heap keeps the most that it has ever held.
      if (service.worked && std::ranges::none_of(connections_, &Connection::answering)) {
        service.worked = false;
        asio::post(workers_.replies, [] { malloc_trim(0); });
      }
      timer.expires_after(kSweepPeriod);
      co_await timer.async_wait(use_awaitable);
    }
  }

  void Open(const std::shared_ptr<Connection>& connection) {
    connections_.insert(connection);
    asio::co_spawn(network_, connection->Serve(), [this, connection](const std::exception_ptr& failure) {
      LogFailure(failure);
      connection->Close();
      connection->Hold(0);
      connections_.erase(connection);
      if (awaited_) awaited_->erase(connection);
      StopIfDrained();
    });
  }

  std::chrono::seconds idle_timeout_;
  std::chrono::seconds keep_alive_interval_;
  std::optional<asio::ssl::context> tls_;
  asio::io_context network_{1};
  Workers workers_;
  tcp::acceptor acceptor_{network_};
  tcp::endpoint endpoint_;
  std::unordered_set<std::shared_ptr<Connection>> connections_;
  std::optional<decltype(connections_)> awaited_;  // Those that were open when draining began.
  Clock::time_point closing_time_ = Clock::time_point::max();
};

HttpServer::HttpServer(const std::string& host, int port, const TlsOptions& tls, std::chrono::seconds idle_timeout,
                       std::chrono::seconds keep_alive_interval)
    : listener_(std::make_unique<Listener>(host, port, tls, idle_timeout, keep_alive_interval)) {}

HttpServer::~HttpServer() = default;

bool HttpServer::IsOnLoopback() const { return listener_->IsOnLoopback(); }

std::string HttpServer::Url() const { return listener_->Url(); }

void HttpServer::Run(HttpHandler& handler) { listener_->Run(handler); }

void HttpServer::Drain() { listener_->Drain(); }

void HttpServer::Stop() { listener_->Stop(); }

}  // namespace winnow

#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <variant>

#include "server/http/tls.h"

// An HTTP/1.1 server. One network thread serves every connection, and a few workers do what may take long.
//
// Replies are pulled, not pushed: their producer only calls `wake`, and the server polls them when the client can take
// more. When the client hangs up, the server destroys the reply, which is the producer's cue to stop.
namespace winnow {

using HttpHeaders = std::map<std::string, std::string, std::less<>>;  // By lower-case name.

class RequestRecord;

struct HttpRequest {
  std::string method;
  std::string path;  // Without the query.
  HttpHeaders headers;
  std::string body;
  std::stop_token hang_up;
  std::shared_ptr<RequestRecord> record;  // See HttpHandler::Begin.

  // Empty if it is absent.
  std::string_view Header(std::string_view name) const {
    const auto found = headers.find(name);
    return found != headers.end() ? found->second : std::string_view();
  }
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "application/json";
  // For a body that is made as it is sent: appends its next piece, or nothing at the end. It runs on a worker.
  std::function<void(std::string&)> more;
};

// Server-sent events. They may be polled on the network thread, so a poll must be brief.
class EventStream {
 public:
  virtual ~EventStream() = default;
  // Appends some of the events that are ready, or a part of one. Returns false after the last.
  virtual bool Poll(std::string& events) = 0;
  // Has the next poll tell the client, and any proxy, that the silent stream is alive.
  virtual void KeepAlive() = 0;
  // Has the next polls end the stream with an error, since the server is stopping.
  virtual void Interrupt() = 0;
};

class DeferredResponse;
using HttpReply = std::variant<HttpResponse, std::unique_ptr<DeferredResponse>, std::unique_ptr<EventStream>>;

// A reply that comes later. It is polled on a worker, and destroyed once it has given one.
class DeferredResponse {
 public:
  virtual ~DeferredResponse() = default;
  virtual std::optional<HttpReply> Poll() = 0;
  // The response in its place, since the server is stopping.
  virtual HttpResponse Interrupt() = 0;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // These come before the body is read. The first gives the request its record, which the server keeps until the
  // response has gone, and returns headers for whatever that is. The second may refuse to read the body.
  virtual HttpHeaders Begin(HttpRequest& request) = 0;
  virtual std::optional<HttpResponse> Screen(const HttpRequest& request) = 0;

  // Runs on a worker if the request has a body, and otherwise on the network thread. While the reply exists, any thread
  // may call `wake` to have it polled.
  virtual HttpReply Handle(const HttpRequest& request, const std::function<void()>& wake) = 0;

  // The response to a request that could not be read. `request` has as much of it as could.
  virtual HttpResponse Refuse(const HttpRequest& request, int status, const std::string& message) = 0;
};

class HttpServer {
 public:
  // Listens at once. Port 0 is any free one. Throws Error if it cannot be had.
  // A client may keep the server waiting for `idle_timeout` at a time, whether to read or to write. A stream is
  // silent for at most `keep_alive_interval`, unless that is zero.
  HttpServer(const std::string& host, int port, const TlsOptions& tls, std::chrono::seconds idle_timeout,
             std::chrono::seconds keep_alive_interval);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  bool IsOnLoopback() const;
  std::string Url() const;

  // Serves on this thread, until it has stopped.
  void Run(HttpHandler& handler);

  // Drain stops once the requests that are open now have been answered. Until then it still takes new ones, for the
  // handler to refuse. Stop ends the open ones with an error. Any thread may call them.
  void Drain();
  void Stop();

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace winnow

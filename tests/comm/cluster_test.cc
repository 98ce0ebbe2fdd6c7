// Hosts as objects of one process, on loopback.
#include "comm/cluster.h"

#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <map>
#include <vector>

#include "base/channel.h"
#include "comm/wire.h"

namespace winnow {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

#ifdef __SANITIZE_THREAD__
constexpr size_t kLongMessage = 1 << 14;  // It looks up a suppression for each word.
#else
constexpr size_t kLongMessage = 1 << 22;
#endif

// Host 0 may listen on it, but the system gives it to nobody else.
class ReservedPort {
 public:
  ReservedPort() {
    const int reuse = 1;
    EXPECT_EQ(setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &reuse, sizeof(reuse)), 0);
    socklen_t size = sizeof(address_);
    EXPECT_EQ(bind(socket_, reinterpret_cast<sockaddr*>(&address_), size), 0);
    getsockname(socket_, reinterpret_cast<sockaddr*>(&address_), &size);
  }
  ReservedPort(const ReservedPort&) = delete;
  ReservedPort& operator=(const ReservedPort&) = delete;
  ~ReservedPort() { close(socket_); }

  int number() const { return ntohs(address_.sin_port); }

 private:
  const int socket_ = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address_{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
};

// Waits for the cluster to end.
std::string FailureOf(Cluster& cluster) {
  EXPECT_THROW(cluster.Receive(0, Topic::kReports), Closed);
  return cluster.Failure().value_or("none");
}

class Hosts : public testing::Test {
 protected:
  ClusterOptions Host(int host, int hosts = 2) const {
    return {.hosts = hosts, .host = host, .port = port_.number(), .key = std::string(32, 'k'), .version = "1.0"};
  }

  static void ExpectContact(Cluster& head, Cluster& other) {
    other.Send(0, Topic::kSetup, "here");
    EXPECT_EQ(head.Receive(other.host(), Topic::kSetup), "here");
  }

  const ReservedPort port_;
};

TEST_F(Hosts, JoinInAnyOrderAndReachEachOtherInOrder) {
  Cluster last(Host(2, 3));
  Cluster head(Host(0, 3));
  Cluster middle(Host(1, 3));
  ExpectContact(head, last);
  ExpectContact(head, middle);
  constexpr int kMessages = 3000;  // More than ZeroMQ would queue by default.
  for (int i = 0; i < kMessages; ++i) middle.Send(2, Topic::kSteps, std::to_string(i));
  head.Send(2, Topic::kMasks, std::string(kLongMessage, 'm'));
  EXPECT_EQ(last.Receive(0, Topic::kMasks).size(), kLongMessage);
  for (int i = 0; i < kMessages; ++i) ASSERT_EQ(last.Receive(1, Topic::kSteps), std::to_string(i));

  middle.Fail("out of luck");
  for (Cluster* host : {&head, &middle, &last}) EXPECT_EQ(FailureOf(*host), "host 1: out of luck");
}

TEST_F(Hosts, StopTogetherWithoutFailing) {
  Cluster head(Host(0));
  Cluster other(Host(1));
  ExpectContact(head, other);
  head.Leave();
  EXPECT_EQ(FailureOf(other), "none");
}

TEST_F(Hosts, RefuseStrangersByNameAndCarryOn) {
  Cluster head(Host(0));
  const auto refusal = [&](const auto& edit) {
    ClusterOptions options = Host(1);
    edit(options);
    Cluster stranger(options);
    return FailureOf(stranger);
  };
  EXPECT_THAT(refusal([](auto& host) { host.version = "1.1"; }), HasSubstr("version 1.1, and host 0 runs 1.0"));
  EXPECT_THAT(refusal([](auto& host) { host.hosts = 3; }), HasSubstr("--nnodes is 3"));
  EXPECT_THAT(refusal([](auto& host) { host.key->back() = 'x'; }), HasSubstr("WINNOW_CLUSTER_KEY"));
  EXPECT_THAT(refusal([](auto& host) { host.key.reset(); }), HasSubstr("WINNOW_CLUSTER_KEY"));

  Cluster other(Host(1));
  ExpectContact(head, other);
  EXPECT_THAT(refusal([](auto& /*host*/) {}), HasSubstr("another host has that --node-rank"));
  ExpectContact(head, other);
}

TEST_F(Hosts, GiveUpOnOneThatNeverComes) {
  ClusterOptions options = Host(0);
  options.join_timeout = std::chrono::milliseconds(10);
  Cluster head(options);
  EXPECT_EQ(FailureOf(head), "host 1 has not come in 0.01 s");
}

TEST_F(Hosts, RefuseBadOptions) {
  const auto expect_refusal = [&](const char* message, const auto& edit) {
    ClusterOptions options = Host(0);
    edit(options);
    EXPECT_THAT([&] { Cluster{options}; }, ThrowsMessage<Error>(HasSubstr(message)));
  };
  expect_refusal("at least 32 characters", [](auto& host) { host.key = "short"; });
  expect_refusal("must be below --nnodes", [](auto& host) { host.host = 2; });
  expect_refusal("is not on loopback", [](auto& host) {
    host.address = "0.0.0.0";
    host.key.reset();
  });
  const Cluster first(Host(0));
  expect_refusal("Choose another --master-addr or --master-port", [](auto& /*host*/) {});
}

struct Inner {
  std::string name;
  std::optional<std::string> note;
  bool operator==(const Inner&) const = default;
};

struct Outer {
  int number = 0;
  std::vector<Inner> list;
  std::map<std::string, double> table;
  std::array<char, 2> id{};
  bool operator==(const Outer&) const = default;
};

TEST(Connect, CarriesNestedValuesAndRefusesAnyOtherLength) {
  const Outer value{.number = -3, .list = {{"a", "b"}, {}}, .table = {{"x", 0.5}, {"y", 2}}, .id = {1, 2}};
  const std::string bytes = Encode(value);
  EXPECT_EQ(Decode<Outer>(bytes), value);
  for (size_t size = 0; size < bytes.size(); ++size) EXPECT_THROW(Decode<Outer>(bytes.substr(0, size)), Error);
  EXPECT_THROW(Decode<Outer>(bytes + '\0'), Error);
}

TEST(Connect, RefusesWhatNoHostWrites) {
  struct Padded {
    bool flag = false;
    int number = 0;
  };
  std::string bytes = Encode(Padded{true, 7});
  EXPECT_EQ(bytes.size(), sizeof(bool) + sizeof(int));
  bytes[0] = 2;
  EXPECT_THROW(Decode<Padded>(bytes), Error);
  using Table = std::map<int, int>;
  EXPECT_THROW(Decode<Table>(Encode(std::vector<Table::value_type>{{1, 0}, {1, 0}})), Error);
  EXPECT_THROW(Decode<std::vector<Inner>>(Encode(~uint64_t{0})), Error);
}

}  // namespace
}  // namespace winnow

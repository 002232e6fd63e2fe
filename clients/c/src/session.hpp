// The client's part in a run: join, pass on each request exactly once, and resume.
#pragma once

#include <future>

#include "handshake.hpp"
#include "table.hpp"

namespace stepwire {

// It owns the link, the number of the last request, and that request's reply.
class Session {
public:
    enum class Event { Nothing, Joined, Request, Over };

    explicit Session(const Settings& settings);
    ~Session();

    // Keeps the link up until something happens, or the deadline. `Joined` begins a new run, and
    // `Request` fills in `request`. Neither comes while a request is unanswered.
    Event wait(double deadline, Request& request);
    // Where to write the reply, and what to call then.
    Bytes& reply() { return reply_; }
    void reply_is_ready();
    // Tells the server that the client is going, if it is connected.
    void leave(const std::string& reason);

    const Welcome& welcome() const { return welcome_; }
    // The one that the open request has come through, if any. An empty reply is in there.
    Table* table() { return table_.get(); }
    Link* link() { return link_.get(); }

private:
    Event receive(double deadline, Request& request);
    Event begin(const Request& request);
    Event connect(double deadline);
    void send_reply_if_owed();
    void on_stop(const Json& stop);
    void on_link_down(const std::string& why);

    const Settings& settings_;
    const Address address_;
    const std::size_t num_envs_;
    Json join_;
    Welcome welcome_;
    bool is_over_ = false;
    int resyncs_ = 0;  // in a row

    std::uint64_t served_ = 0;
    bool is_running_ = false;  // whether the envs are at work on a request
    bool may_spin_ = false;
    Bytes reply_;
    std::shared_ptr<Table> table_;

    std::unique_ptr<Link> link_;
    // The last request's number that came on this link, and the last that was answered on it.
    std::uint64_t asked_ = 0, answered_ = 0;

    double patience_, down_since_ = now(), next_attempt_ = 0, pause_ = 0;
    std::string why_down_;
    std::atomic<bool> cancelled_{false};
    std::future<Answer> attempt_;  // last, since its thread reads the members above
};

}  // namespace stepwire

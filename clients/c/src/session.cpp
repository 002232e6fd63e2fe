#include "session.hpp"

#include <sstream>
#include <thread>

namespace stepwire {
namespace {

constexpr int kMostResyncs = 3;
constexpr double kFirstPause = 0.01, kLongestPause = 0.5;

}  // namespace

Session::Session(const Settings& settings)
    : settings_(settings),
      address_(settings.address),
      num_envs_(settings.num_envs()),
      join_(introduction(settings)),
      patience_(settings.connect_timeout) {}

Session::~Session() { cancelled_ = true; }

Session::Event Session::wait(double deadline, Request& request) {
    do {
        if (is_over_) break;
        try {
            const Event event = link_ ? receive(deadline, request) : connect(deadline);
            if (event != Event::Nothing) return event;
        } catch (const LinkDown& down) {
            on_link_down(printable(down.what()));
        }
    } while (now() < deadline);
    return is_over_ ? Event::Over : Event::Nothing;
}

Session::Event Session::receive(double deadline, Request& request) {
    Bytes message;
    if (!link_->receive(message, deadline, may_spin_)) {
        if (is_running_ || !link_->table || !link_->table->is_asked()) return Event::Nothing;
        request = link_->table->take(served_ + 1);
        table_ = link_->table;
        asked_ = request.seq;
        return begin(request);
    }
    request =
        Request::read(std::move(message), num_envs_, settings_.observations, settings_.actions);
    if (request.type == Request::Type::Stop) {
        on_stop(request.header);
        return Event::Nothing;
    }
    if (request.type == Request::Type::Table) {
        link_->table = std::make_shared<Table>(request.header, link_->take_files(), settings_);
        return Event::Nothing;
    }
    asked_ = request.seq;
    if (served_ && request.seq == served_) {  // its answer was lost with the old link
        send_reply_if_owed();
        return Event::Nothing;
    }
    if (request.seq != served_ + 1 || is_running_) throw ProtocolError("a request is out of order");
    return begin(request);
}

Session::Event Session::begin(const Request& request) {
    served_ = request.seq;
    is_running_ = true;
    if (request.type != Request::Type::Call) may_spin_ = request.spin;
    return Event::Request;
}

void Session::reply_is_ready() {
    is_running_ = false;
    if (table_) std::exchange(table_, nullptr)->end_turn(reply_.empty());
    send_reply_if_owed();
}

void Session::send_reply_if_owed() {
    if (!link_ || is_running_ || asked_ == answered_) return;
    if (!reply_.empty()) link_->send(reply_);
    answered_ = asked_;
}

Session::Event Session::connect(double deadline) {
    using Seconds = std::chrono::duration<double>;
    if (!attempt_.valid()) {
        if (is_running_ && !served_) return Event::Nothing;  // the old run's tasks must end first
        std::this_thread::sleep_for(Seconds(seconds_until(std::min(deadline, next_attempt_), 1)));
        if (now() < next_attempt_) return Event::Nothing;
        // Only a client whose envs have been used belongs to one run.
        Json join = join_;
        if (served_) join["run"] = Json::binary(welcome_.run);
        attempt_ = std::async(std::launch::async, shake_hands, std::cref(address_),
                              std::cref(settings_), std::move(join), std::cref(cancelled_));
    }
    if (attempt_.wait_for(Seconds(seconds_until(deadline, 1))) != std::future_status::ready)
        return Event::Nothing;
    Answer answer = attempt_.get();
    if (!answer.link) {
        on_stop(answer.stop);
        return Event::Nothing;
    }
    link_ = std::move(answer.link);
    asked_ = answered_ = 0;
    patience_ = settings_.reconnect_timeout;
    pause_ = 0;
    why_down_.clear();
    settings_.log((served_ ? "resumed the run at " : "joined the run at ") + address_.text);
    if (served_) return Event::Nothing;
    welcome_ = std::move(answer.welcome);
    return Event::Joined;
}

void Session::on_stop(const Json& stop) {
    const std::string code = printable(as_text(field(stop, "code")));
    const std::string reason = stop.contains("reason") ? printable(as_text(stop["reason"])) : "";
    if (code == "wait") throw LinkDown(reason);
    link_.reset();
    if (code == "resync") resyncs_ = served_ <= 1 ? resyncs_ + 1 : 0;
    is_over_ = code == "done" || code == "full";
    if (!is_over_ && (code != "resync" || resyncs_ > kMostResyncs))
        throw std::runtime_error("the server at " + address_.text + " refused this client: " +
                                 reason);
    settings_.log(code + ": " + reason);
    if (is_over_) return;
    join_ = introduction(settings_);
    next_attempt_ = now() + (served_ ? kFirstPause : kLongestPause);
    served_ = 0;
    down_since_ = now();
}

void Session::on_link_down(const std::string& why) {
    if (link_) down_since_ = now();
    link_.reset();
    if (why != why_down_) settings_.log("waiting for " + address_.text + ": " + why);
    why_down_ = why;
    if (patience_ >= 0 && now() >= down_since_ + patience_) {
        std::ostringstream message;
        message << "no stepwire server took this client at " << address_.text << " for "
                << patience_ << " s (" << why << "). To wait longer, call stepwire_set_timeouts";
        throw std::runtime_error(message.str());
    }
    next_attempt_ = now() + pause_;
    pause_ = std::clamp(2 * pause_, kFirstPause, kLongestPause);
}

void Session::leave(const std::string& reason) {
    if (link_) link_->send(write_message({{"type", "leave"}, {"reason", valid_utf8(reason)}}));
    link_.reset();
}

}  // namespace stepwire

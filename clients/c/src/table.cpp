#include "table.hpp"

#include <algorithm>

#ifdef __linux__
#include <sys/epoll.h>
#endif

namespace stepwire {
namespace {

enum Turn : std::uint8_t { kAsked = 1, kAnswered = 2, kOnTheLink = 3 };
constexpr std::uint8_t kForAnyAnswer = 1;
constexpr std::int64_t kNothing = -1;

std::size_t count_in(const Json& map, const char* key, std::uint64_t most = INT32_MAX) {
    const std::uint64_t count = field(map, key).is_null() ? 0 : as_count(field(map, key));
    if (count > most) throw ProtocolError(std::string("its table's `") + key + "` is too large");
    return std::size_t(count);
}

const Json& for_leaf(const Json& laid, const char* key, std::size_t leaf) {
    const Json& list = as_list(field(laid, key));
    if (leaf >= list.size())
        throw ProtocolError(std::string("its table's `") + key + "` lacks a leaf");
    return list[leaf];
}

Descriptor file_of(std::vector<Descriptor>& files, std::size_t index) {
    if (files.size() != 3) throw ProtocolError("its table did not come with three descriptors");
    return std::move(files[index]);
}

// The bell is never read, so only an edge-triggered watch can tell that it has rung again.
int listen_to([[maybe_unused]] int bell) {
#ifdef __linux__
    const int listener = ::epoll_create1(EPOLL_CLOEXEC);
    epoll_event event{EPOLLIN | EPOLLET, {}};
    if (listener >= 0 && !::epoll_ctl(listener, EPOLL_CTL_ADD, bell, &event)) return listener;
    if (listener >= 0) ::close(listener);
#endif
    throw std::system_error(errno, std::generic_category(), "cannot watch the table");
}

}  // namespace

Table::Table(const Json& laid, std::vector<Descriptor> files, const Settings& settings)
    : info_bytes(count_in(laid, "info_bytes")),
      final_bytes(count_in(laid, "final_bytes")),
      laid_(laid),
      settings_(settings),
      num_envs_(settings.num_envs()),
      clients_(count_in(laid, "clients")),
      length_(count_in(laid, "length")),
      memory_(file_of(files, 0)),
      bell_(file_of(files, 1)),
      servers_bell_(file_of(files, 2)),
      listener_(listen_to(bell_.get())) {
    memory_.keep_in_place();
    turn_ = column("turn", 1);
    turns_ = column("turns", clients_);
    asleep_ = column("asleep", 1);
    server_ = column("server", 1);
}

std::uint8_t* Table::column(const char* name, std::size_t size, std::size_t offset) {
    return memory_.span(std::uint64_t(count_in(field(laid_, "at"), name)) + offset, size);
}

bool Table::is_asked() const { return __atomic_load_n(turn_, __ATOMIC_ACQUIRE) == kAsked; }

// As the frame that would have carried it on the link, so that there is one reader.
Bytes Table::request_frame(std::uint64_t seq) {
    const auto& leaves = settings_.actions.leaves();
    const std::int64_t shift =
        field(laid_, "into").is_null() ? kNothing : load<std::int64_t>(column("shift", 8));
    Bytes frame(4);
    append_number(frame, std::uint32_t(length_));
    append_number(frame, seq);
    for (const bool flag : {field(laid_, "autoreset") == true, false, field(laid_, "spin") == true,
                            shift != kNothing})
        frame.push_back(flag);
    append(frame, column("ops", num_envs_), num_envs_);
    for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf) {
        std::string dtype = as_text(for_leaf(laid_, "dtypes", leaf));
        dtype.resize(4);
        append(frame, dtype.data(), dtype.size());
    }
    for (std::size_t leaf = 0; shift != kNothing && leaf < settings_.observations.leaves().size();
         ++leaf)
        append_number(frame, as_count(for_leaf(laid_, "into", leaf)) + std::uint64_t(shift));
    for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf) {
        // A dtype's size is the number after its kind. `Request::read` judges the rest of it.
        const std::string& dtype = as_text(for_leaf(laid_, "dtypes", leaf));
        const std::size_t digits = std::min<std::size_t>(2, dtype.size());
        std::uint64_t size = std::strtoul(dtype.substr(digits, 2).c_str(), nullptr, 10) % 100;
        for (const std::size_t factor : {num_envs_, std::max<std::size_t>(length_, 1),
                                         std::size_t(leaves[leaf].type.count)})
            size = std::min<std::uint64_t>(size * factor, INT32_MAX);
        const std::uint64_t start = as_count(for_leaf(laid_, "actions", leaf));
        append(frame, memory_.span(start, std::size_t(size)), std::size_t(size));
    }
    if (length_) append(frame, column("reset_if", num_envs_), num_envs_);
    return frame;
}

Request Table::take(std::uint64_t seq) {
    Request request =
        Request::read(request_frame(seq), num_envs_, settings_.observations, settings_.actions);
    for (std::size_t env = 0; length_ && env < num_envs_; ++env) {
        const auto seed = load<std::int64_t>(column("seeds", 8, 8 * env));
        request.header["seeds"].push_back(seed == kNothing ? Json() : Json(std::uint64_t(seed)));
    }
    return request;
}

void Table::end_turn(bool is_in_the_table) {
    __atomic_store_n(turn_, is_in_the_table ? kAnswered : kOnTheLink, __ATOMIC_RELEASE);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    const std::uint8_t wanted = __atomic_load_n(server_, __ATOMIC_RELAXED);
    if (!is_in_the_table || !wanted) return;
    for (std::size_t client = 0; wanted != kForAnyAnswer && client < clients_; ++client)
        if (__atomic_load_n(turns_ + client, __ATOMIC_RELAXED) == kAsked) return;
    const std::uint64_t once = 1;
    if (::write(servers_bell_.get(), &once, sizeof once) < 0)
        throw std::system_error(errno, std::generic_category(), "cannot wake the server");
}

void Table::set_asleep(bool asleep) {
    __atomic_store_n(asleep_, asleep, __ATOMIC_RELAXED);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void Table::hear_bell() {
#ifdef __linux__
    epoll_event event;
    ::epoll_wait(listener_.get(), &event, 1, 0);
#endif
}

void Table::put(const char* name, const Bytes& data, std::size_t offset) {
    if (!data.empty()) std::memcpy(column(name, data.size(), offset), data.data(), data.size());
}

std::uint8_t* Table::observations(std::size_t leaf, std::size_t size) {
    return memory_.span(as_count(for_leaf(laid_, "observations", leaf)), size);
}

}  // namespace stepwire

#include "request.hpp"

#include <algorithm>

#include "values.hpp"

namespace stepwire {
namespace {

// Fills in one request, for a client with these envs and spaces.
struct RequestReader {
    Request& request;
    std::size_t num_envs;
    const Space &observations, &actions;

    void set_autoreset(bool autoreset) {
        request.reset_if.assign(num_envs, autoreset ? kIfTerminated | kIfTruncated : 0);
    }

    Bytes byte_for_each_env(Cursor& cursor) {
        const std::uint8_t* first = cursor.take(num_envs);
        return Bytes(first, first + num_envs);
    }

    Bytes byte_for_each_env(const Json& bin) {
        if (as_bytes(bin).size() != num_envs) throw ProtocolError("a bin must have a byte per env");
        return as_bytes(bin);
    }

    void take_column(Cursor& cursor, const Leaf& leaf, const std::string& typestr) {
        const Dtype dtype = Dtype::parse(typestr);
        const std::size_t step_bytes = num_envs * leaf.type.count * dtype.size;
        request.actions.push_back({dtype, cursor.take(request.length, step_bytes)});
    }

    void read_frame() {
        Cursor cursor(request.frame);
        cursor.take(4);
        const auto length = cursor.number<std::uint32_t>();
        request.type = length ? Request::Type::Chunk : Request::Type::Step;
        request.length = length ? length : 1;
        request.seq = cursor.number<std::uint64_t>();
        const std::uint8_t* flags = cursor.take(4);
        set_autoreset(flags[0]);
        request.quiet = flags[1];
        request.spin = flags[2];
        request.ops = byte_for_each_env(cursor);
        const auto* dtypes = reinterpret_cast<const char*>(cursor.take(actions.leaves().size(), 4));
        for (std::size_t leaf = 0; flags[3] && leaf < observations.leaves().size(); ++leaf)
            request.into.push_back(cursor.number<std::uint64_t>());
        for (const Leaf& leaf : actions.leaves()) {
            take_column(cursor, leaf, std::string(dtypes, strnlen(dtypes, 4)));
            dtypes += 4;
        }
        if (!length) return;
        request.reset_if = byte_for_each_env(cursor);
        if (const std::size_t rest = cursor.left())
            request.header["seeds"] = read_msgpack(cursor.take(rest), rest);
    }

    void read_header() {
        const Json& header = request.header;
        const std::string& type = as_text(field(header, "type"));
        if (type == "stop" || type == "table") {
            request.type = type == "stop" ? Request::Type::Stop : Request::Type::Table;
            return;
        }
        request.seq = as_count(field(header, "seq"));
        request.quiet = field(header, "quiet") == true;
        request.spin = field(header, "spin") == true;
        if (type == "call") return read_call();
        const Json &ops = field(header, "ops"), &into = field(header, "into");
        request.ops = ops.is_null() ? Bytes(num_envs, type == "reset" ? kReset : kStep)
                                    : byte_for_each_env(ops);
        if (!into.is_null()) {
            for (const Json& offset : as_list(into)) request.into.push_back(as_count(offset));
            if (into.size() != observations.leaves().size())
                throw ProtocolError("`into` must have an offset for each leaf");
        }
        if (type == "reset") {
            request.type = Request::Type::Reset;
        } else if (type == "step") {
            set_autoreset(field(header, "autoreset") == true);
            read_actions();
        } else if (type == "chunk") {
            request.type = Request::Type::Chunk;
            request.length = as_count(field(header, "length"));
            if (!request.length) throw ProtocolError("a chunk must have a step");
            request.reset_if = byte_for_each_env(field(header, "reset_if"));
            read_actions();
        } else {
            throw ProtocolError("it sent a '" + printable(type) + "' in place of a request");
        }
    }

    void read_actions() {
        const Json& columns = as_list(field(request.header, "actions"));
        if (columns.size() != actions.leaves().size())
            throw ProtocolError("`actions` must have a column for each leaf");
        for (std::size_t leaf = 0; leaf < columns.size(); ++leaf) {
            Cursor data(as_bytes(field(columns[leaf], "data")));
            take_column(data, actions.leaves()[leaf], as_text(field(columns[leaf], "dtype")));
            if (data.left()) throw ProtocolError("a column of actions is too long");
        }
    }

    void read_call() {
        request.type = Request::Type::Call;
        as_text(field(request.header, "op"));
        as_text(field(request.header, "name"));
        for (const Json& env : as_list(field(request.header, "envs"))) {
            if (as_count(env) >= num_envs) throw ProtocolError("a call names an unknown env");
            request.called.push_back(as_count(env));
        }
    }

    void check_entries() {
        if (std::any_of(request.ops.begin(), request.ops.end(), [](int op) { return op > kReset; }))
            throw ProtocolError("`ops` has a byte other than 0, 1 and 2");
        for (const char* key : {"seeds", "options", "generators"}) {
            const Json& list = field(request.header, key);
            if (!list.is_null() && as_list(list).size() != num_envs)
                throw ProtocolError("`" + (key + std::string("` must have an entry for each env")));
        }
    }
};

}  // namespace

Request Request::read(Bytes message, std::size_t num_envs, const Space& observations,
                      const Space& actions) {
    Request request;
    RequestReader reader{request, num_envs, observations, actions};
    try {
        if (Cursor(message).number<std::uint32_t>() == 0) {
            request.frame = std::move(message);
            reader.read_frame();
        } else {
            request.header = read_message(message);
            reader.read_header();
        }
    } catch (const std::invalid_argument& error) {
        // The trainer chose the dtype, so it gets a failure and the client goes on.
        request.unreadable = error.what();
        request.length = 1;
    }
    reader.check_entries();
    return request;
}

const Json& Request::entry(const char* list, std::size_t env) const {
    const Json& entries = field(header, list);
    return entries.is_null() ? entries : entries[env];
}

}  // namespace stepwire

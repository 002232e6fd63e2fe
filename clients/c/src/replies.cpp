#include "replies.hpp"

#include "calls.hpp"

namespace stepwire {

void ReplyWriter::write(Bytes& reply, double seconds, Link* link, Table* table) {
    const Request& request = scheduler_.request();
    const bool is_call = request.type == Request::Type::Call;
    if (scheduler_.failure()) {
        reply = write_message(failure(*scheduler_.failure()));
        return;
    }
    if (is_call) reply = write_message(answer_call(request, settings_, envs_));
    else if (welcome_.columns) write_columns(reply, seconds, place_observations(link), table);
    else reply = write_message(result(seconds, place_observations(link)));

    if (reply.size() > welcome_.max_message_bytes) {
        reply = write_message(failure(
            {"its reply has " + std::to_string(reply.size()) + " bytes, past the limit of " +
             std::to_string(welcome_.max_message_bytes) +
             ". Raise the server's max_message_bytes, or give each client fewer envs"}));
    } else if (!is_call) {
        schemas_.unannounced = nullptr;
    }
}

bool ReplyWriter::place_observations(Link* link) const {
    const std::vector<std::uint64_t>& into = scheduler_.request().into;
    if (!link || into.empty()) return false;
    for (std::size_t leaf = 0; leaf < into.size(); ++leaf) {
        const std::size_t size = envs_[0].observation[leaf].size();
        std::uint8_t* column = link->shared_memory(into[leaf], size * envs_.size());
        if (!column) return false;
        copy_column(column, leaf);
    }
    return true;
}

void ReplyWriter::copy_column(std::uint8_t* column, std::size_t leaf) const {
    for (const Env& env : envs_) {
        const Bytes& row = env.observation[leaf];
        if (env.was_reset) std::copy(row.begin(), row.end(), column + env.index * row.size());
    }
}

// Returns false if a row is too long for its room.
bool ReplyWriter::write_table(Table& table, const Bytes& schemas, double seconds,
                              bool placed) const {
    const std::size_t size = envs_.size();
    Bytes data;
    const auto put = [&](const char* column, std::size_t offset = 0) {
        table.put(column, data, offset);
        data.clear();
    };
    const auto put_row = [&](const char* column, const Env& env, std::size_t room) {
        return data.size() <= room && (put(column, env.index * room), true);
    };
    for (const Env& env : envs_) {
        if (schemas[env.index]) env.info.append_row(data);
        if (!put_row("infos", env, table.info_bytes)) return false;
        if (schemas[size + env.index]) append(data, env.final_observation);
        if (!put_row("finals", env, table.final_bytes)) return false;
        if (schemas[2 * size + env.index]) env.final_info.append_row(data);
        if (!put_row("final_infos", env, table.info_bytes)) return false;
    }
    std::size_t at = 0;
    for (const char* column : {"info_schemas", "final_schemas", "final_info_schemas"}) {
        append(data, schemas.data() + size * at++, size);
        put(column);
    }
    append_outcomes<double>(data, &Outcome::reward);
    put("rewards");
    append_outcomes<std::uint8_t>(data, &Outcome::terminated);
    put("terminated");
    append_outcomes<std::uint8_t>(data, &Outcome::truncated);
    put("truncated");
    if (welcome_.digest) append_digests(data);
    put("digests");
    append_number(data, seconds);
    put("seconds");
    for (std::size_t leaf = 0; !placed && leaf < envs_[0].observation.size(); ++leaf)
        copy_column(table.observations(leaf, size * envs_[0].observation[leaf].size()), leaf);
    return true;
}

void ReplyWriter::write_columns(Bytes& reply, double seconds, bool placed, Table* table) {
    const std::size_t size = envs_.size();
    Bytes schemas(3 * size);
    for (const Env& env : envs_) {
        schemas[env.index] = env.info.schema_in(schemas_);
        if (!env.has_final) continue;
        const auto final = schemas_.number("", [&] { return settings_.observations.schema(); });
        const auto final_info = final ? env.final_info.schema_in(schemas_) : std::uint8_t(0);
        if (!final_info && !env.final_info.empty()) continue;  // both travel as values
        schemas[size + env.index] = final;
        schemas[2 * size + env.index] = final_info;
    }
    Json extras;
    Bytes packed_extras;
    if (!schemas_.unannounced.is_null()) extras["shapes"] = schemas_.unannounced;
    add_values(extras, schemas);
    if (!extras.is_null()) append_msgpack(packed_extras, extras);
    // Observations that were to go into the batch and could not have no place in the table.
    const bool is_where_asked = placed || scheduler_.request().into.empty();
    if (table && extras.is_null() && is_where_asked && write_table(*table, schemas, seconds, placed))
        return reply.clear();

    reply.assign(4, 0);
    append_number(reply, std::uint32_t(packed_extras.size()));
    append_number(reply, scheduler_.request().seq);
    append_number(reply, seconds);
    append_number(reply, std::uint64_t(placed));
    append_outcomes<double>(reply, &Outcome::reward);
    append_outcomes<std::uint8_t>(reply, &Outcome::terminated);
    append_outcomes<std::uint8_t>(reply, &Outcome::truncated);
    append(reply, schemas);
    if (welcome_.digest) append_digests(reply);
    append(reply, packed_extras);
    for (const Env& env : envs_)
        if (schemas[env.index]) env.info.append_row(reply);
    for (const Env& env : envs_) {
        if (schemas[size + env.index]) append(reply, env.final_observation);
        if (schemas[2 * size + env.index]) env.final_info.append_row(reply);
    }
    if (placed || scheduler_.request().quiet) return;
    for (std::size_t leaf = 0; leaf < envs_[0].observation.size(); ++leaf)
        append_column(reply, leaf);
}

Json ReplyWriter::result(double seconds, bool placed) const {
    const Request& request = scheduler_.request();
    Json columns = Json::array();
    for (std::size_t leaf = 0; !request.quiet && leaf < envs_[0].observation.size(); ++leaf) {
        columns.push_back(placed ? Json() : Json::binary({}));
        if (!placed) append_column(columns.back().get_binary(), leaf);
    }
    Json message = {{"type", "result"}, {"seq", request.seq}, {"seconds", seconds}};
    message["observations"] = std::move(columns);
    add_outcomes(message);
    if (welcome_.digest) append_digests((message["digests"] = Json::binary({})).get_binary());
    add_values(message, Bytes(3 * envs_.size()));
    return message;
}

Json ReplyWriter::failure(const Failure& what) const {
    const Request& request = scheduler_.request();
    Json message = {{"type", "failure"},
                    {"seq", request.seq},
                    {"message", valid_utf8(what.message)},
                    {"env", what.env ? Json(*what.env) : Json()},
                    {"missing_attribute", what.missing_attribute}};
    // Envs before the one that failed may have finished episodes.
    if (what.env && !request.actions.empty()) add_outcomes(message);
    return message;
}

void ReplyWriter::add_values(Json& message, const Bytes& schemas) const {
    for (const Env& env : envs_) {
        if (!env.info.empty() && !schemas[env.index]) {
            if (!message.contains("infos")) message["infos"] = Json::array_t(envs_.size());
            message["infos"][env.index] = env.info.value();
        }
        if (env.has_final && !schemas[envs_.size() + env.index])
            message["finals"].push_back(
                {{"env", env.index},
                 {"observation", settings_.observations.value(env.final_observation.data())},
                 {"info", env.final_info.value()}});
        if (env.has_saved)
            message["generators"].push_back(Json::array({env.index, Json::binary(env.state)}));
        if (env.cut_by)
            message["errors"].push_back(Json::array({env.index, valid_utf8(*env.cut_by)}));
    }
}

void ReplyWriter::add_outcomes(Json& message) const {
    const auto bin = [&](const char* key) -> Bytes& {
        return (message[key] = Json::binary({})).get_binary();
    };
    append_outcomes<double>(bin("rewards"), &Outcome::reward);
    append_outcomes<std::uint8_t>(bin("terminated"), &Outcome::terminated);
    append_outcomes<std::uint8_t>(bin("truncated"), &Outcome::truncated);
}

template <class Number, class Member>
void ReplyWriter::append_outcomes(Bytes& to, Member Outcome::* member) const {
    for (const Env& env : envs_)
        for (const Outcome& outcome : env.outcomes) append_number(to, Number(outcome.*member));
}

void ReplyWriter::append_digests(Bytes& to) const {
    for (const Env& env : envs_) {
        append_number(to, env.action_digest);
        append_number(to, env.was_reset ? env.digest_observation() : std::uint64_t(0));
        append_number(to, env.final_digest);
        for (const Outcome& outcome : env.outcomes) {
            append_number(to, outcome.reward);
            append_number(to, std::uint8_t(outcome.terminated));
            append_number(to, std::uint8_t(outcome.truncated));
        }
    }
}

void ReplyWriter::append_column(Bytes& to, std::size_t leaf) const {
    for (const Env& env : envs_) append(to, env.observation[leaf]);
}

}  // namespace stepwire

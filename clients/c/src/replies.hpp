// Writes what the envs gave during a request as its reply.
#pragma once

#include "link.hpp"
#include "scheduler.hpp"
#include "table.hpp"

namespace stepwire {

// It lasts for one run, and owns the schemas that were announced in it.
class ReplyWriter {
public:
    ReplyWriter(const Settings& settings, const Welcome& welcome, const Scheduler& scheduler)
        : settings_(settings), welcome_(welcome), scheduler_(scheduler), envs_(scheduler.envs()) {}

    // The observations go to the link's shared memory, if there is a link and the request asks.
    // If the request has come through a table and all fits in there, `reply` is left empty.
    void write(Bytes& reply, double seconds, Link* link, Table* table);

private:
    bool place_observations(Link* link) const;
    void write_columns(Bytes& reply, double seconds, bool placed, Table* table);
    bool write_table(Table& table, const Bytes& schemas, double seconds, bool placed) const;
    void copy_column(std::uint8_t* column, std::size_t leaf) const;
    Json result(double seconds, bool placed) const;
    Json failure(const Failure& what) const;

    // `schemas` has the frame's three numbers for each env. What has a 0 is added as a value.
    void add_values(Json& message, const Bytes& schemas) const;
    void add_outcomes(Json& message) const;
    template <class Number, class Member>
    void append_outcomes(Bytes& to, Member Outcome::* member) const;
    void append_digests(Bytes& to) const;
    void append_column(Bytes& to, std::size_t leaf) const;

    const Settings& settings_;
    const Welcome welcome_;
    const Scheduler& scheduler_;
    const std::vector<Env>& envs_;
    SchemaTable schemas_;
};

}  // namespace stepwire

// The table: shared memory through which all clients on shm:// take their steps.
#pragma once

#include "memory.hpp"
#include "request.hpp"
#include "settings.hpp"

namespace stepwire {

// It owns the mapping and both bells. Every place in it is checked against the mapping's size.
class Table {
public:
    // `laid` is the server's `table` message. Throws ProtocolError.
    Table(const Json& laid, std::vector<Descriptor> files, const Settings& settings);

    bool is_asked() const;
    // The request, once there is one.
    Request take(std::uint64_t seq);
    // If the reply is not in the table, it must go on the link afterwards.
    void end_turn(bool is_in_the_table);

    void set_asleep(bool asleep);
    // It becomes readable when the server wakes its clients, until `hear_bell`.
    int bell() const { return listener_.get(); }
    void hear_bell();

    // Writes into the client's part of a column, or of an observation leaf.
    void put(const char* column, const Bytes& data, std::size_t offset = 0);
    std::uint8_t* observations(std::size_t leaf, std::size_t size);

    const std::size_t info_bytes, final_bytes;  // the room for one row

private:
    std::uint8_t* column(const char* name, std::size_t size, std::size_t offset = 0);
    Bytes request_frame(std::uint64_t seq);

    const Json laid_;
    const Settings& settings_;
    const std::size_t num_envs_, clients_, length_;
    SharedMemory memory_;
    Descriptor bell_, servers_bell_, listener_;
    std::uint8_t *turn_, *turns_, *asleep_, *server_;
};

}  // namespace stepwire

// The env: swing a pendulum up and keep it there, with the physics of Gymnasium's Pendulum-v1.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>

class Pendulum {
public:
    using Observation = std::array<float, 3>;
    static constexpr double max_speed = 8, max_torque = 2;

    void seed(std::uint64_t value) { generator.seed(value); }

    // The generator is all that outlives a reset.
    std::string generator_state() const {
        std::ostringstream text;
        text << generator;
        return text.str();
    }

    void set_generator_state(const std::string& state) {
        std::istringstream text(state);
        if (!(text >> generator)) throw std::invalid_argument("that is not a Pendulum's state");
    }

    void reset() {
        angle = uniform(pi);
        speed = uniform(1);
        steps = 0;
    }

    // Returns the reward.
    double step(double action) {
        const double torque = std::clamp(action, -max_torque, max_torque);
        const double tilt = std::remainder(angle, 2 * pi);
        const double cost = tilt * tilt + 0.1 * speed * speed + 0.001 * torque * torque;
        speed += (1.5 * gravity * std::sin(angle) + 3 * torque) * dt;
        speed = std::clamp(speed, -max_speed, max_speed);
        angle += speed * dt;
        ++steps;
        return -cost;
    }

    bool truncated() const { return steps >= max_steps; }

    Observation observe() const {
        return {float(std::cos(angle)), float(std::sin(angle)), float(speed)};
    }

private:
    static constexpr double pi = 3.14159265358979323846, gravity = 10, dt = 0.05;
    static constexpr int max_steps = 200;

    // std::uniform_real_distribution differs between standard libraries, and a seed should not.
    double uniform(double limit) { return limit * (double(generator() >> 11) * 0x1p-52 - 1); }

    std::mt19937_64 generator{std::random_device{}()};
    double angle = 0, speed = 0;
    int steps = 0;
};

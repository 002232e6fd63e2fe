# On Debian or Ubuntu: apt-get install g++ libpoco-dev nlohmann-json3-dev libssl-dev
# Not optimised, so that it builds quickly. Set CXXFLAGS=-O2 for a heavier env.
CXXFLAGS ?= -Wall -Wextra

build/pendulum: client.cpp link.hpp pendulum.hpp
	mkdir -p build
	$(CXX) -std=c++17 $(CXXFLAGS) $< -o $@ $(LDFLAGS) -lPocoNet -lPocoFoundation -lcrypto

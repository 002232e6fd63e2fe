# On Debian or Ubuntu:
#   apt-get install cmake g++ libpoco-dev nlohmann-json3-dev libssl-dev libxxhash-dev
CXXFLAGS ?= -O2 -Wall -Wextra
LIBRARY := ../c/build/libstepwire.a

build/pendulum: client.cpp pendulum.hpp $(LIBRARY)
	mkdir -p build
	$(CXX) -std=c++17 $(CXXFLAGS) -I../c/include $< $(LIBRARY) -o $@ $(LDFLAGS) \
		-lPocoNet -lPocoFoundation -lcrypto -lxxhash -pthread

$(LIBRARY): ../c/CMakeLists.txt $(wildcard ../c/src/* ../c/include/*)
	cmake -S ../c -B ../c/build
	cmake --build ../c/build
	touch $@

# Builds the C library, its examples and the JavaScript client.
CLIENT_DEBS := cmake g++ libpoco-dev nlohmann-json3-dev libssl-dev libxxhash-dev
C_BUILD := clients/c/build
C_32 := $(abspath $(C_BUILD))/32-bit
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -g1
# $(call with_c_library,BUILD): the flags of a program that uses that build of the library.
with_c_library = -Wall -Wextra -Werror -Iclients/c/include -L$(1) -lstepwire -Wl,-rpath,$(abspath $(1))

.PHONY: client-programs client-tools 32-bit-tools client-cpp client-sanitized bench-c
client-programs: client-sanitized $(C_BUILD)/near_free $(C_BUILD)/Corridor.exe \
		clients/js/node_modules/.package-lock.json

# Only Debian has a 32-bit build of Poco.
ifeq ($(shell . /etc/os-release 2>/dev/null && echo $$ID $$VERSION_ID $$(uname -m)),debian 12 x86_64)
client-programs: $(C_32)/probe
client-tools: 32-bit-tools
endif

bench-c: $(VENV)/.dev $(C_BUILD)/near_free
	$(BIN)/python -m benchmarks.c_library $(C_BUILD)/near_free $(ARGS)

client-tools:
	@command -v cmake >/dev/null && $(CXX) -E -x c++ /dev/null -o /dev/null -std=c++17 \
		-include Poco/Net/Net.h -include nlohmann/json_fwd.hpp -include openssl/hmac.h \
		-include xxhash.h 2>/dev/null || $(call apt_install,$(CLIENT_DEBS))

# It builds the library and the camera example too.
client-cpp: client-tools
	$(MAKE) -C clients/cpp

client-sanitized: client-tools
	cmake -S clients/c -B $(C_BUILD)/sanitized -DCMAKE_BUILD_TYPE=None \
		-DCMAKE_C_FLAGS="$(SANITIZE)" -DCMAKE_CXX_FLAGS="$(SANITIZE)"
	cmake --build $(C_BUILD)/sanitized
	$(CC) $(SANITIZE) tests/heavy/c/probe.c -o $(C_BUILD)/sanitized/probe \
		$(call with_c_library,$(C_BUILD)/sanitized)

$(C_BUILD)/near_free: benchmarks/near_free.c client-cpp
	$(CC) -O2 $< -o $@ $(call with_c_library,$(C_BUILD))

# The 32-bit libraries are unpacked here, so that the system needs no second architecture.
APT_32 := apt-get -qq -o APT::Architecture=i386 -o APT::Architectures=i386 -o APT::Sandbox::User=root \
	-o Dir::State=$(C_32) -o Dir::State::status=/dev/null -o Dir::Cache=$(C_32)
LIB_32 := $(C_32)/usr/lib/i386-linux-gnu
32-bit-tools:
	@$(CXX) -m32 -E -x c++ /dev/null -o /dev/null -include cerrno 2>/dev/null \
		|| $(call apt_install,g++-multilib)

$(C_32)/.unpacked:
	mkdir -p $(C_32)/lists/partial $(C_32)/archives/partial
	$(APT_32) update
	cd $(C_32) && $(APT_32) download libpoconet80 libpocofoundation80 libpcre3 zlib1g libssl3 \
		libssl-dev libxxhash0 && for each in *.deb; do dpkg -x $$each .; done
	cp -a $(C_32)/lib/i386-linux-gnu/. $(LIB_32)
	touch $@

$(C_32)/probe: tests/heavy/c/probe.c $(wildcard clients/c/src/*) $(C_32)/.unpacked | client-tools
	$(CC) -m32 -msse2 -mfpmath=sse -Iclients/c/include -c $< -o $@.o
	printf '#include "%s"\n' clients/c/src/*.cpp | $(CXX) -m32 -std=c++17 -Wall -Wextra -Werror -o $@ \
		-I. -Iclients/c/include -I$(C_32)/usr/include/i386-linux-gnu -x c++ - -x none $@.o -L$(LIB_32) \
		-l:libPocoNet.so.80 -l:libPocoFoundation.so.80 -l:libxxhash.so.0 -lcrypto \
		-Wl,--disable-new-dtags,-rpath,$(LIB_32)

$(C_BUILD)/Corridor.exe: $(wildcard clients/csharp/*.cs) | client-cpp
	@command -v mcs >/dev/null || $(call apt_install,mono-mcs)
	mcs -warnaserror -out:$@ $^

clients/js/node_modules/.package-lock.json: clients/js/package-lock.json
	@command -v npm >/dev/null || $(call apt_install,nodejs npm)
	cd clients/js && npm ci --ignore-scripts
	touch $@

# The C library, its examples and the JavaScript client: built, checked and trained against.
SUITES += test-clients
CLIENT_DEBS := cmake g++ libpoco-dev nlohmann-json3-dev libssl-dev libxxhash-dev
C_BUILD := clients/c/build
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -g1
# $(call with_c_library,BUILD): the flags of a program that uses that build of the library.
with_c_library = -Wall -Wextra -Werror -Iclients/c/include -L$(1) -lstepwire -Wl,-rpath,$(abspath $(1))

.PHONY: test-clients client-tools client-cpp client-sanitized bench-c
test-clients: $(VENV)/.dev client-sanitized $(C_BUILD)/near_free $(C_BUILD)/Corridor.exe \
		clients/js/node_modules/.package-lock.json
	$(BIN)/pytest -q tests/heavy/test_clients*.py tests/heavy/test_c_library*.py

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

$(C_BUILD)/Corridor.exe: $(wildcard clients/csharp/*.cs) | client-cpp
	@command -v mcs >/dev/null || $(call apt_install,mono-mcs)
	mcs -warnaserror -out:$@ $^

clients/js/node_modules/.package-lock.json: clients/js/package-lock.json
	@command -v npm >/dev/null || $(call apt_install,nodejs npm)
	cd clients/js && npm ci --ignore-scripts
	touch $@

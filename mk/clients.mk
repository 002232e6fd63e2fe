# The C++ and JavaScript clients: built, checked and trained against.
SUITES += test-clients
CLIENT_DEBS := g++ libpoco-dev nlohmann-json3-dev libssl-dev

.PHONY: test-clients client-cpp
test-clients: $(VENV)/.dev client-cpp clients/js/node_modules/.package-lock.json
	$(BIN)/pytest -q tests/heavy/test_clients.py

client-cpp:
	@$(CXX) -E -x c++ /dev/null -o /dev/null -std=c++17 -include Poco/Net/Net.h \
		-include nlohmann/json_fwd.hpp -include openssl/hmac.h 2>/dev/null \
		|| $(call apt_install,$(CLIENT_DEBS))
	$(MAKE) -C clients/cpp

clients/js/node_modules/.package-lock.json: clients/js/package-lock.json
	@command -v npm >/dev/null || $(call apt_install,nodejs npm)
	cd clients/js && npm ci --ignore-scripts
	touch $@

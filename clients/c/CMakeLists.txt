# On Debian or Ubuntu:
#   apt-get install cmake g++ libpoco-dev nlohmann-json3-dev libssl-dev libxxhash-dev
cmake_minimum_required(VERSION 3.21)
project(stepwire VERSION 1 LANGUAGES C CXX)
include(GNUInstallDirs)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(nlohmann_json 3.10 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)
find_path(POCO_INCLUDE_DIR Poco/Net/WebSocket.h REQUIRED)
find_library(POCO_NET_LIBRARY PocoNet REQUIRED)
find_library(POCO_FOUNDATION_LIBRARY PocoFoundation REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(stepwire_objects OBJECT
  src/api_serve.cpp src/api_setup.cpp src/api_task.cpp src/arrays.cpp src/calls.cpp src/client.cpp
  src/env.cpp src/handshake.cpp src/info.cpp src/link.cpp src/messages.cpp src/owner.cpp
  src/replies.cpp src/request.cpp src/scheduler.cpp src/session.cpp src/settings.cpp src/space.cpp
  src/table.cpp src/values.cpp src/websocket.cpp)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  target_sources(stepwire_objects PRIVATE src/shm.cpp)
endif()
# As one unit, since most of the time goes to nlohmann/json, which each file would compile again.
set_target_properties(stepwire_objects PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(stepwire_objects PRIVATE cxx_std_17)
target_compile_options(stepwire_objects PRIVATE -Wall -Wextra)
target_include_directories(stepwire_objects PRIVATE include)
target_include_directories(stepwire_objects SYSTEM PRIVATE ${POCO_INCLUDE_DIR} ${XXHASH_INCLUDE_DIR})
target_link_libraries(stepwire_objects
  PRIVATE nlohmann_json::nlohmann_json
  PUBLIC ${POCO_NET_LIBRARY} ${POCO_FOUNDATION_LIBRARY} ${XXHASH_LIBRARY} OpenSSL::Crypto
         Threads::Threads)

add_library(stepwire SHARED)
add_library(stepwire_static STATIC)
foreach(library stepwire stepwire_static)
  target_link_libraries(${library} PRIVATE stepwire_objects)
  target_include_directories(${library} INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/include)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME stepwire)
endforeach()
set_target_properties(stepwire PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR})

install(TARGETS stepwire stepwire_static)
install(FILES include/stepwire.h TYPE INCLUDE)

if(PROJECT_IS_TOP_LEVEL)
  add_executable(camera examples/camera.c)
  target_link_libraries(camera PRIVATE stepwire)
endif()

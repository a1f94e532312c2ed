# A user's project, built against an installed tensorferry.
cmake_minimum_required(VERSION 3.20)
project(user LANGUAGES C)

find_package(tensorferry 0.1 REQUIRED)
add_executable(roundtrip ../../examples/roundtrip.c)
target_link_libraries(roundtrip PRIVATE tensorferry::tensorferry)

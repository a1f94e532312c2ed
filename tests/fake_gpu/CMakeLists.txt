# For the tests alone: neither library is ever installed.
find_package(Threads REQUIRED)

add_library(fake_cuda SHARED contexts.c control.c memory.c queue.c streams.c)
target_include_directories(fake_cuda PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fake_cuda PRIVATE Threads::Threads)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(fake_cufile SHARED cufile.c)
target_link_libraries(fake_cufile PUBLIC fake_cuda)
set_target_properties(fake_cufile PROPERTIES OUTPUT_NAME cufile SOVERSION 0)

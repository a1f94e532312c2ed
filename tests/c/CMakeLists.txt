find_library(cmocka_library cmocka REQUIRED)

# Every call that support/failing_calls.c stands in for.
set(wrappers ${CMAKE_CURRENT_SOURCE_DIR}/support/failing_calls.c)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${wrappers})
file(STRINGS ${wrappers} wrapped REGEX "^(WRAP|MAY_FAIL)")
list(TRANSFORM wrapped REPLACE "^[A-Z_]+\\((-?errno, |NULL, )?[^,]+, ([a-z0-9_]+),.*" "\\2")
list(TRANSFORM wrapped PREPEND "LINKER:--wrap=")

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support OBJECT ${support_sources})
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC tensorferry_static ${cmocka_library})
target_link_options(test_support PUBLIC ${wrapped})
# Under a sanitizer the linker takes the fake driver's calls for references to the wrappers.
set_target_properties(test_support PROPERTIES C_VISIBILITY_PRESET default)
if(NOT FERRY_URING)
  target_compile_definitions(test_support PRIVATE BUILT_WITHOUT_URING)
endif()

add_subdirectory(../fake_gpu fake_gpu)

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
foreach(source ${tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  # Once they are loaded, the library's dlopen finds the fakes, even on a machine with a GPU.
  if(name MATCHES "^test_(model|gpu.*)$")
    target_link_options(${name} PRIVATE LINKER:--no-as-needed)
    target_link_libraries(${name} PRIVATE fake_cufile)
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 240 ENVIRONMENT
    "TENSORFERRY_SETTINGS=none;ASAN_OPTIONS=allocator_may_return_null=1;TSAN_OPTIONS=die_after_fork=0:halt_on_error=1:allocator_may_return_null=1")
endforeach()

add_test(NAME exports COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.sh
  ${PROJECT_SOURCE_DIR}/include/tensorferry.h $<TARGET_FILE:tensorferry>)
add_test(NAME every_call_can_fail COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_wrappers.sh
  $<TARGET_FILE:tensorferry_static> $<TARGET_FILE:test_each_call>)

# Every wait, lock and clock goes through turns.c, and every sync through drive.c.
set(wrapped clock_gettime close eventfd_read eventfd_write fcntl fstatfs fsync ppoll preadv2
  pthread_cond_broadcast pthread_cond_signal pthread_cond_timedwait pthread_cond_wait
  pthread_create pthread_join pthread_mutex_lock pthread_mutex_unlock renameat sched_yield
  statx syscall)
list(TRANSFORM wrapped PREPEND "LINKER:--wrap=")

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(simulation OBJECT ${sources} ../c/support/adamw_model.c ../c/support/random.c)
target_include_directories(simulation PUBLIC ../c ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(simulation PUBLIC tensorferry_static)
target_link_options(simulation PUBLIC ${wrapped})

add_executable(simulator)
target_link_libraries(simulator PRIVATE simulation)
if(FERRY_SANITIZE OR CMAKE_CROSSCOMPILING OR NOT FERRY_URING)
  add_test(NAME simulator COMMAND simulator 100 2000)
  return()
endif()
add_test(NAME simulator COMMAND simulator 2000)

# The simulator must catch each of these. Its altered file is linked in place of the library's.
function(plant name file right wrong)
  set(original ${PROJECT_SOURCE_DIR}/src/${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} text)
  string(REPLACE "${right}" "${wrong}" altered "${text}")
  if(altered STREQUAL text)
    message(FATAL_ERROR "Cannot plant ${name}: src/${file} no longer has '${right}'")
  endif()
  file(GENERATE OUTPUT ${name}.c CONTENT "${altered}")
  add_executable(planted_${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.c)
  target_link_libraries(planted_${name} PRIVATE simulation)
  add_test(NAME planted_${name} COMMAND planted_${name} 2000)
  set_tests_properties(planted_${name} PROPERTIES PASS_REGULAR_EXPRESSION "broke a promise")
endfunction()

plant(ignored_completion engine/block/job.c "int rc = check_result(job)" "int rc = 0 * check_result(job)")
plant(no_file_fsync engine/api/file_finish.c "&& file->is_durable)" "&& false)")
plant(no_directory_fsync os/replace.c "return durable ?" "return durable && false ?")
plant(no_edge_lock engine/block/edge.c "ferry_claim_try(file, &job->edge, job->block.offset)" "1")
plant(trusted_locks engine/api/file.c "!= FERRY_MOUNT_LOCAL" "< 0")
plant(early_staging_reuse memory/staging.c "^= UINT64_MAX" "^= 0ULL")
plant(skipped_checksum engine/block/payload.c "    add_checksum(piece, crc)" "    (void)crc")

pd_test(server_test
  SOURCES api_test.cpp checkpoint_test.cpp client.cpp guard_test.cpp http_test.cpp
          messages_test.cpp pool_test.cpp relay.cpp responses_test.cpp
          remote_runner_test.cpp remote_test.cpp scripted_test.cpp served.cpp work_test.cpp
  LIBRARIES pd_remote pd_server pd_test_models pd_test_scripts)

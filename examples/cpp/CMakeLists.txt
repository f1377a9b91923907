cmake_minimum_required(VERSION 3.18)
project(torch_rnn_example CXX)

find_package(torch_rnn REQUIRED)

add_executable(streaming streaming.cpp)
target_link_libraries(streaming PRIVATE torch_rnn::torch_rnn)

add_executable(packaged packaged.cpp)
target_link_libraries(packaged PRIVATE torch_rnn::torch_rnn)

add_executable(stored stored.cpp)
target_link_libraries(stored PRIVATE torch_rnn::torch_rnn)

// chat MODEL QUESTION [PREFILL DECODE]: streams an answer, and says which device did what.

#include <pd/llm.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3 && argc != 5) {
    std::cerr << "usage: chat MODEL QUESTION [PREFILL DECODE]\n";
    return 2;
  }
  try {
    pd::Llm llm(argv[1],
                {.prefill = argc == 5 ? argv[3] : "auto", .decode = argc == 5 ? argv[4] : "auto"});
    const pd::Reply reply =
        llm.chat({{"user", argv[2]}},
                 {.max_tokens = 200, .temperature = 0, .on_text = [](std::string_view piece) {
                    std::cout << piece << std::flush;
                  }});
    std::cout << "\n";
    for (const pd::Reply::Part& part : reply.plan) {
      std::cout << part.device << " read tokens " << part.start << " to " << part.end << "\n";
    }
    std::cout << "first token after " << reply.timings.ttft_ms << " ms\n";
  } catch (const pd::Error& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}

pd_library(pd_tokenizer
  SOURCES added_tokens.cpp bpe.cpp byte_alphabet.cpp detokenizer.cpp normalizer.cpp
          pre_tokenizer.cpp regex.cpp splittings.cpp stop_filter.cpp token_list.cpp
          tokenizer.cpp tokenizer_document.cpp tokenizer_json.cpp unicode.cpp vocabulary.cpp
  PUBLIC pd_base
  PRIVATE PCRE2::8BIT utf8proc::utf8proc)

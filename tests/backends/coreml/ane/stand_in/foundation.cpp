// As much of Foundation as the ane device uses.

#include "backends/coreml/ane/stand_in/runtime.h"
#include "base/utf8.h"

namespace pd::stand_in {
namespace {

using Elements = std::vector<Id>;

Id string_with_utf8(Id, Sel, const char* bytes) {
  if (!bytes) violation("stringWithUTF8String: was given NULL");
  const std::string text = bytes;
  return valid_utf8_prefix(text) == text.size() ? make_string(text) : nullptr;
}

const char* utf8_string(Id self, Sel) { return state<std::string>(self, "NSString").c_str(); }

Id file_url(Id, Sel, Id path, bool is_folder) {
  if (!is_folder) violation("a package or a compiled model is a folder");
  return make_url(text_of(path));
}

Id number_with_integer(Id, Sel, long value) { return make("NSNumber", value); }

long integer_value(Id self, Sel) { return state<long>(self, "NSNumber"); }

Id array_with_objects(Id, Sel, Id* objects, unsigned long count) {
  return make_array(Elements(objects, objects + count));
}

unsigned long array_count(Id self, Sel) { return state<Elements>(self, "NSArray").size(); }

Id object_at(Id self, Sel, unsigned long index) {
  const Elements& elements = state<Elements>(self, "NSArray");
  if (index >= elements.size()) violation("an index is beyond its array");
  return elements[index];
}

Id dictionary_with_objects(Id, Sel, Id* objects, Id* keys, unsigned long count) {
  std::map<std::string, Id> entries;
  for (unsigned long i = 0; i < count; ++i) entries[text_of(keys[i])] = objects[i];
  return make_dictionary(entries);
}

// In no useful order.
Id all_keys(Id self, Sel) {
  Elements keys;
  for (const auto& entry : entries_of(self)) keys.insert(keys.begin(), make_string(entry.first));
  return make_array(keys);
}

Id object_for_key(Id self, Sel, Id key) {
  const auto found = entries_of(self).find(text_of(key));
  return found == entries_of(self).end() ? nullptr : found->second;
}

Id process_info(Id, Sel) {
  Id version =
      make_string(fault("system:14.0") ? "Version 14.0 (stand-in)" : "Version 15.0 (stand-in)");
  return make("NSProcessInfo", {}, {{"operatingSystemVersionString", version}});
}

}  // namespace

Methods foundation_methods() {
  return {{"+NSString stringWithUTF8String:", method(string_with_utf8)},
          {"-NSString UTF8String", method(utf8_string)},
          {"+NSURL fileURLWithPath:isDirectory:", method(file_url)},
          {"-NSURL path", method(property)},
          {"+NSNumber numberWithInteger:", method(number_with_integer)},
          {"-NSNumber integerValue", method(integer_value)},
          {"+NSArray arrayWithObjects:count:", method(array_with_objects)},
          {"-NSArray count", method(array_count)},
          {"-NSArray objectAtIndex:", method(object_at)},
          {"+NSDictionary dictionaryWithObjects:forKeys:count:", method(dictionary_with_objects)},
          {"-NSDictionary allKeys", method(all_keys)},
          {"-NSDictionary objectForKey:", method(object_for_key)},
          {"-NSError localizedDescription", method(property)},
          {"+NSProcessInfo processInfo", method(process_info)},
          {"-NSProcessInfo operatingSystemVersionString", method(property)}};
}

Id make_string(const std::string& text) { return make("NSString", text); }

Id make_url(const std::string& path) { return make("NSURL", {}, {{"path", make_string(path)}}); }

Id make_array(const std::vector<Id>& elements) {
  std::map<std::string, Id> held;
  for (Id element : elements) {
    object(element);
    held.emplace(std::to_string(held.size()), element);
  }
  return make("NSArray", elements, held);
}

Id make_numbers(const std::vector<long>& values) {
  Elements numbers;
  for (const long value : values) numbers.push_back(make("NSNumber", value));
  return make_array(numbers);
}

Id make_dictionary(const std::map<std::string, Id>& entries) {
  for (const auto& entry : entries) object(entry.second);
  return make("NSDictionary", {}, entries);
}

Id make_error(const std::string& description) {
  return make("NSError", {}, {{"localizedDescription", make_string(description)}});
}

std::string text_of(Id string) { return state<std::string>(string, "NSString"); }

std::string path_of(Id url) { return text_of(object(url, "NSURL").held.at("path")); }

std::vector<long> numbers_of(Id array) {
  std::vector<long> values;
  for (Id number : state<Elements>(array, "NSArray"))
    values.push_back(state<long>(number, "NSNumber"));
  return values;
}

const std::map<std::string, Id>& entries_of(Id dictionary) {
  return object(dictionary, "NSDictionary").held;
}

}  // namespace pd::stand_in

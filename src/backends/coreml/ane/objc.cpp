#include "backends/coreml/ane/objc.h"

#include <dlfcn.h>

#include <algorithm>

namespace pd::ane {
namespace {

std::vector<void*> open_libraries(const std::filesystem::path& stand_in) {
  if (!stand_in.empty()) {
    void* library = ::dlopen(stand_in.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) fail("cannot open the stand-in for Core ML: {}; check its path", ::dlerror());
    return {library};
  }
#ifdef __APPLE__
  std::vector<void*> libraries;
  for (const char* path : {"/usr/lib/libobjc.A.dylib", "/usr/lib/libSystem.B.dylib",
                           "/System/Library/Frameworks/Foundation.framework/Foundation",
                           "/System/Library/Frameworks/CoreVideo.framework/CoreVideo",
                           "/System/Library/Frameworks/CoreML.framework/CoreML"}) {
    libraries.push_back(::dlopen(path, RTLD_LAZY | RTLD_LOCAL));
    if (!libraries.back()) fail("cannot open {}; use another device", path);
  }
  // Only for measuring energy, so it may be missing.
  if (void* reports = ::dlopen("/usr/lib/libIOReport.dylib", RTLD_LAZY | RTLD_LOCAL))
    libraries.push_back(reports);
  return libraries;
#else
  fail("needs a Mac with Apple silicon; ane-sim simulates it on any machine");
#endif
}

}  // namespace

ObjC::ObjC(const std::filesystem::path& stand_in, bool cpu_only)
    : stand_in_(stand_in),
      cpu_only_(cpu_only),
      libraries_(open_libraries(stand_in)),
      get_class_(symbol<Id(const char*)>("objc_getClass")),
      class_of_(symbol<Id(Id)>("object_getClass")),
      register_selector_(symbol<void*(const char*)>("sel_registerName")),
      implementation_(symbol<Method(Id, void*)>("class_getMethodImplementation")),
      retain_(symbol<Id(Id)>("objc_retain")),
      release_(symbol<void(Id)>("objc_release")),
      push_pool_(symbol<void*()>("objc_autoreleasePoolPush")),
      pop_pool_(symbol<void(void*)>("objc_autoreleasePoolPop")) {}

void* ObjC::find_symbol(const char* name) const {
  for (void* library : libraries_) {
    if (void* address = ::dlsym(library, name)) return address;
  }
  fail("the Core ML runtime has no {}; use another device", name);
}

Id ObjC::type(const char* name) const {
  Id found = get_class_(name);
  if (!found) fail("the Core ML runtime has no class {}; update macOS", name);
  return found;
}

bool ObjC::responds(Id object, const char* selector) const {
  return send<bool>(object, "respondsToSelector:", register_selector_(selector));
}

bool ObjC::is_a(Id object, const char* class_name) const {
  return send<bool>(object, "isKindOfClass:", type(class_name));
}

Id ObjC::string(const std::string& utf8) const {
  Id made = send(type("NSString"), "stringWithUTF8String:", utf8.c_str());
  if (!made) fail("Core ML takes only UTF-8 names, and '{}' is not one; rename it", utf8);
  return made;
}

Id ObjC::folder_url(const std::filesystem::path& path) const {
  return send(type("NSURL"),
              "fileURLWithPath:isDirectory:", string(std::filesystem::absolute(path)), true);
}

Id ObjC::numbers(const std::vector<Integer>& values) const {
  std::vector<Id> objects;
  objects.reserve(values.size());
  for (const Integer value : values) {
    objects.push_back(send(type("NSNumber"), "numberWithInteger:", value));
  }
  return send(type("NSArray"), "arrayWithObjects:count:", objects.data(), Count{objects.size()});
}

Id ObjC::dictionary(const std::map<std::string, Id>& entries) const {
  std::vector<Id> keys;
  std::vector<Id> objects;
  for (const auto& [key, object] : entries) {
    keys.push_back(string(key));
    objects.push_back(object);
  }
  return send(type("NSDictionary"), "dictionaryWithObjects:forKeys:count:", objects.data(),
              keys.data(), Count{keys.size()});
}

std::string ObjC::text(Id string) const {
  const char* utf8 = send<const char*>(string, "UTF8String");
  return utf8 ? utf8 : "";
}

std::vector<Id> ObjC::elements(Id array) const {
  std::vector<Id> objects(send<Count>(array, "count"));
  for (Count i = 0; i < objects.size(); ++i) objects[i] = send(array, "objectAtIndex:", i);
  return objects;
}

std::vector<Integer> ObjC::integers(Id array) const {
  std::vector<Integer> values;
  for (Id number : elements(array)) values.push_back(send<Integer>(number, "integerValue"));
  return values;
}

std::string ObjC::describe(Id error) const {
  if (!error) return "no reason given";
  std::string line = text(send(error, "localizedDescription"));
  std::ranges::replace(line, '\n', ' ');
  return line;
}

std::string ObjC::system_version() const {
  const Pool pool(*this);
  return text(send(send(type("NSProcessInfo"), "processInfo"), "operatingSystemVersionString"));
}

}  // namespace pd::ane

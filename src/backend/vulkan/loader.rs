//! Finds the Vulkan loader.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use ash::{khr, vk};

/// Never unloaded, because some drivers leave threads behind.
pub(super) static LOADER: LazyLock<Result<ash::Entry, String>> = LazyLock::new(|| {
    if cfg!(target_os = "macos") {
        let sdk = env::var_os("VULKAN_SDK").map(PathBuf::from);
        return first_with_a_driver(&macos_libraries(sdk, env::home_dir().as_deref()));
    }
    // SAFETY: this runs the initializers of the system's Vulkan loader, which must be trusted.
    unsafe { ash::Entry::load() }.map_err(|cause| cause.to_string())
});

/// macOS has no loader of its own, and does not search the folders in which one is installed.
/// MoltenVK can be called without a loader, but then no layer works, so it comes last.
fn macos_libraries(named_sdk: Option<PathBuf>, home: Option<&Path>) -> Vec<PathBuf> {
    let installed = home.and_then(|home| fs::read_dir(home.join("VulkanSDK")).ok());
    let mut sdks = Vec::from_iter(installed.into_iter().flatten().flatten().map(|it| it.path()));
    sdks.sort_by_key(|sdk| {
        let name = sdk.file_name().unwrap_or_default().to_string_lossy();
        std::cmp::Reverse(Vec::from_iter(name.split('.').map(|part| part.parse::<u32>().ok())))
    });
    // A bare name is left to the system's search, which finds what an application has bundled.
    let mut folders = vec![PathBuf::new()];
    folders.extend(named_sdk.map(|sdk| sdk.join("lib")));
    folders.extend(["/opt/homebrew/lib", "/usr/local/lib", "/opt/local/lib"].map(PathBuf::from));
    folders.extend(sdks.iter().map(|sdk| sdk.join("macOS/lib")));
    let names = ["libvulkan.1.dylib", "libvulkan.dylib", "libMoltenVK.dylib"];
    names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name))).collect()
}

/// An SDK's loader finds its driver only if the shell was set up for it.
fn first_with_a_driver(libraries: &[PathBuf]) -> Result<ash::Entry, String> {
    // SAFETY: this runs the initializers of an installed Vulkan library, which must be trusted.
    let loaded = libraries.iter().filter_map(|path| unsafe { ash::Entry::load_from(path) }.ok());
    let mut loaded = loaded.inspect(|entry| std::mem::forget(entry.clone()));
    loaded.find(has_driver).ok_or_else(|| {
        "found neither a loader with a driver nor MoltenVK, which `brew install molten-vk` installs"
            .to_owned()
    })
}

fn has_driver(entry: &ash::Entry) -> bool {
    let names = [khr::portability_enumeration::NAME.as_ptr()];
    let plain = vk::InstanceCreateInfo::default();
    let portable = plain
        .enabled_extension_names(&names)
        .flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
    [portable, plain].iter().any(|info| {
        // SAFETY: an extension that is not offered is an error, and nothing is made on the instance.
        unsafe { entry.create_instance(info, None).map(|it| it.destroy_instance(None)).is_ok() }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loaders_come_before_moltenvk_and_newer_sdks_before_older_ones() {
        let home = tempfile::tempdir().unwrap();
        let sdk = |version| home.path().join("VulkanSDK").join(version);
        for version in ["1.3.99.0", "1.3.296.0"] {
            fs::create_dir_all(sdk(version)).unwrap();
        }
        let libraries = macos_libraries(Some("/named".into()), Some(home.path()));
        let expected = [
            "libvulkan.1.dylib".into(),
            "/named/lib/libvulkan.1.dylib".into(),
            "/opt/homebrew/lib/libvulkan.1.dylib".into(),
            sdk("1.3.296.0").join("macOS/lib/libvulkan.1.dylib"),
            sdk("1.3.99.0").join("macOS/lib/libvulkan.1.dylib"),
            "/opt/homebrew/lib/libMoltenVK.dylib".into(),
        ];
        let places = expected.map(|path| libraries.iter().position(|it| *it == path).unwrap());
        assert!(places.is_sorted(), "{libraries:?}");
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn libraries_that_are_missing_or_not_vulkans_are_passed_over() {
        let libraries =
            ["/missing/libvulkan.so.1", "libm.so.6", "libvulkan.so.1"].map(PathBuf::from);
        assert!(first_with_a_driver(&libraries).is_ok());
        assert!(first_with_a_driver(&libraries[..2]).is_err_and(|it| it.contains("MoltenVK")));
    }
}

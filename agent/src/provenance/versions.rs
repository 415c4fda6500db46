//! Reads the versions of frameworks, CUDA and NCCL from the names of the job's files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// As they are named in a `.dist-info` folder.
const FRAMEWORKS: &str = "accelerate deepspeed flash_attn horovod jax keras lightning megatron_core nemo_toolkit \
    paddlepaddle_gpu pytorch_lightning ray tensorflow torch torchtitan transformer_engine transformers triton";
/// Our name, the start of the library's, and that of the wheel which may have brought it.
const LIBRARIES: [(&str, &str, &str); 2] =
    [("cuda", "libcudart.so.", "nvidia_cuda_runtime"), ("nccl", "libnccl.so.", "nvidia_nccl")];
/// The starts of the names of programs that stand beside their Python.
const OF_PYTHON: [&str; 4] = ["python", "torchrun", "accelerate", "deepspeed"];
const MOST_FOLDERS: usize = 16;

/// Where a job's packages and libraries are.
#[derive(Default)]
pub struct Places {
    python_path: Vec<PathBuf>,
    /// That of the command's Python. It counts until the job is seen to use one.
    likely_site: Option<PathBuf>,
    sites: BTreeSet<PathBuf>,
    libraries: BTreeSet<PathBuf>,
}

fn site_above(file: &Path) -> Option<&Path> {
    file.ancestors().find(|level| level.ends_with("site-packages") || level.ends_with("dist-packages"))
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or("")
}

/// By name. The first folder that has a package counts.
fn packages<'a>(folders: impl Iterator<Item = &'a Path>) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for entry in folders.take(MOST_FOLDERS).filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten()
    {
        let name = entry.file_name().to_string_lossy().into_owned();
        let mut parts =
            name.strip_suffix(".dist-info").or(name.strip_suffix(".egg-info")).unwrap_or("").split('-');
        if let Some((name, version)) = parts.next().zip(parts.next()) {
            found.entry(name.to_lowercase()).or_insert(format!("{version:.64}"));
        }
    }
    found
}

/// The packages' folder of the installation whose `bin` holds the program, if it has only one.
fn site_beside(program: &Path) -> Option<PathBuf> {
    let pythons = fs::read_dir(program.parent()?.parent()?.join("lib")).ok()?.flatten();
    let pythons = pythons.filter(|entry| entry.file_name().to_string_lossy().starts_with("python"));
    let mut sites = BTreeSet::from_iter(
        pythons.filter_map(|entry| entry.path().join("site-packages").canonicalize().ok()),
    );
    sites.pop_first().filter(|_| sites.is_empty())
}

impl Places {
    pub fn of_command(command: &[String]) -> Self {
        let paths = |name| Vec::from_iter(env::var_os(name).iter().flat_map(env::split_paths));
        let program = Path::new(&command[0]);
        let folders = if command[0].contains('/') { vec![".".into()] } else { paths("PATH") };
        let is_of_python = OF_PYTHON.iter().any(|start| file_name(program).starts_with(start));
        let found =
            folders.iter().map(|folder| folder.join(program)).find(|path| is_of_python && path.is_file());
        Self {
            python_path: paths("PYTHONPATH"),
            likely_site: found.and_then(|path| site_beside(&path)),
            ..Self::default()
        }
    }

    /// Takes the `maps` of some processes, and returns whether there is anything new in them.
    pub fn add_mapped(&mut self, maps: impl Iterator<Item = String>) -> bool {
        let known = self.sites.len() + self.libraries.len();
        for map in maps {
            let mut files =
                Vec::from_iter(map.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..]))));
            files.dedup();
            for file in files {
                self.sites.extend(site_above(file).map(Into::into));
                let is_library = LIBRARIES.iter().any(|(_, start, _)| file_name(file).starts_with(start));
                self.libraries.extend(is_library.then(|| file.into()));
            }
        }
        self.sites.len() + self.libraries.len() > known
    }

    pub fn versions(&self) -> BTreeMap<String, String> {
        let likely = self.likely_site.iter().filter(|_| self.sites.is_empty());
        let mut versions =
            packages(self.python_path.iter().chain(&self.sites).chain(likely).map(PathBuf::as_path));
        versions.retain(|name, _| FRAMEWORKS.split_whitespace().any(|known| known == name));
        // Only a library that has been loaded counts, since an image may have several.
        for (name, start, wheel) in LIBRARIES {
            let version = |library: &PathBuf| match file_name(library).strip_prefix(start)? {
                whole if whole.contains('.') => Some(whole.to_owned()),
                major => {
                    let mut beside = packages(site_above(library).into_iter()).into_iter();
                    beside
                        .find(|(name, version)| {
                            name.starts_with(wheel) && version.split('.').next() == Some(major)
                        })
                        .map(|(_, version)| version)
                }
            };
            versions.extend(self.libraries.iter().find_map(version).map(|version| (name.into(), version)));
        }
        versions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_counts_once_it_is_loaded_and_a_wheels_has_the_wheels_version() {
        let infos =
            ["torch-2.11.0+cu130", "numpy-2.5.2", "nvidia_nccl_cu13-2.28.9", "nvidia_cuda_runtime-13.0.96"];
        let files = infos.map(|name| format!("my env/site-packages/{name}.dist-info/METADATA"));
        let root = crate::testing::tree(&files.each_ref().map(|file| (file.as_str(), "")));
        let line =
            |file: &str| format!("7f00-7f01 r-xp 00000000 fe:00 42   {}\n", root.path().join(file).display());
        let mut places = Places::default();
        assert!(places.add_mapped([line("my env/site-packages/torch/lib/libtorch.so")].into_iter()));
        assert_eq!(Vec::from_iter(places.versions().into_keys()), ["torch"]);
        let maps = line("my env/site-packages/nvidia/nccl/lib/libnccl.so.2")
            + &line("/usr/lib/libcudart.so.12.4.127");
        assert!(places.add_mapped([maps.clone()].into_iter()) && !places.add_mapped([maps].into_iter()));
        assert_eq!(Vec::from_iter(places.versions().into_values()), ["12.4.127", "2.28.9", "2.11.0+cu130"]);
    }
}

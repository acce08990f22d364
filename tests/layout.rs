//! The source keeps its shape: no folder has an import circle, only the crate's roots lie loose,
//! and a type's name has one meaning.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};

/// A path from the crate's root, to a module or to an item.
type Name = Vec<String>;

/// What one file names outside its tests.
#[derive(Default)]
struct Mentions {
    /// What a `pub use` offers, by the name that it offers it under.
    offered: BTreeMap<String, Name>,
    used: Vec<Name>,
    /// The types and traits that it defines for other files.
    types: Vec<String>,
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    attributes.iter().any(|it| it.parse_args::<syn::Ident>().is_ok_and(|word| word == "test"))
}

fn leaves(tree: &syn::UseTree, prefix: &[String]) -> Vec<(String, Name)> {
    let with = |last: &syn::Ident| [prefix, &[last.to_string()]].concat();
    match tree {
        syn::UseTree::Path(it) => leaves(&it.tree, &with(&it.ident)),
        syn::UseTree::Name(it) => vec![(it.ident.to_string(), with(&it.ident))],
        syn::UseTree::Rename(it) => vec![(it.rename.to_string(), with(&it.ident))],
        syn::UseTree::Glob(_) => vec![("*".into(), prefix.into())],
        syn::UseTree::Group(it) => it.items.iter().flat_map(|it| leaves(it, prefix)).collect(),
    }
}

impl Visit<'_> for Mentions {
    fn visit_item(&mut self, item: &syn::Item) {
        if let syn::Item::Struct(syn::ItemStruct { vis, ident, .. })
        | syn::Item::Enum(syn::ItemEnum { vis, ident, .. })
        | syn::Item::Trait(syn::ItemTrait { vis, ident, .. })
        | syn::Item::Type(syn::ItemType { vis, ident, .. }) = item
            && !matches!(vis, syn::Visibility::Inherited)
        {
            self.types.push(ident.to_string());
        }
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        if !is_for_tests(&module.attrs) {
            visit::visit_item_mod(self, module);
        }
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        let leaves = leaves(&item.tree, &[]);
        match item.vis {
            _ if is_for_tests(&item.attrs) => {}
            syn::Visibility::Inherited => self.used.extend(leaves.into_iter().map(|it| it.1)),
            _ => self.offered.extend(leaves),
        }
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.used.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }
}

fn read_modules(folder: &Path, module: &[String], modules: &mut BTreeMap<Name, Mentions>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let stem = path.file_stem().unwrap().to_str().unwrap();
        let name = match stem {
            "tests" | "loom_model" | "fuzzing" | "main" => continue,
            "mod" | "lib" => module.into(),
            _ => [module, &[stem.into()]].concat(),
        };
        if path.is_dir() {
            read_modules(&path, &name, modules);
        } else if path.extension().is_some_and(|it| it == "rs") {
            let file = syn::parse_file(&fs::read_to_string(&path).unwrap()).unwrap();
            modules.entry(name).or_default().visit_file(&file);
        }
    }
}

/// The module that defines what `module` calls `name`.
fn definer(modules: &BTreeMap<Name, Mentions>, module: &Name, name: &[String]) -> Name {
    let mut at = module.clone();
    for word in name {
        let inner = [at.as_slice(), std::slice::from_ref(word)].concat();
        match word.as_str() {
            "crate" => at.clear(),
            "super" => drop(at.pop()),
            "self" => {}
            _ if modules.contains_key(&inner) => at = inner,
            _ => {
                let origin = modules[&at].offered.get(word).filter(|origin| origin.len() > 1);
                return origin.map_or(at.clone(), |origin| definer(modules, &at, origin));
            }
        }
    }
    at
}

#[test]
fn no_folder_has_an_import_circle() {
    let mut modules = BTreeMap::new();
    read_modules(Path::new("src"), &[], &mut modules);
    // Each import joins two entries of the deepest folder that has both of its ends.
    let mut imports = BTreeSet::new();
    for (module, mentions) in &modules {
        for target in mentions.used.iter().map(|name| definer(&modules, module, name)) {
            let depth = module.iter().zip(&target).take_while(|(a, b)| a == b).count();
            let entry = |name: &Name| name.get(depth).cloned().unwrap_or("mod.rs".into());
            if target != *module {
                imports.insert((module[..depth].join("/"), entry(module), entry(&target)));
            }
        }
    }
    assert!(imports.len() > modules.len(), "the imports were not found");
    // What is left when the first and last links of all chains have been taken away lies on a circle.
    loop {
        let before = imports.clone();
        imports.retain(|(folder, from, to)| {
            before.iter().any(|it| (&it.0, &it.1) == (folder, to))
                && before.iter().any(|it| (&it.0, &it.2) == (folder, from))
        });
        if imports.len() == before.len() {
            break;
        }
    }
    let lines = imports.iter().map(|(folder, from, to)| format!("src/{folder}: {from} -> {to}\n"));
    assert!(imports.is_empty(), "these imports form circles:\n{}", lines.collect::<String>());
}

#[test]
fn only_the_roots_of_the_crate_lie_loose() {
    let entries = fs::read_dir("src").unwrap().map(|entry| entry.unwrap().path());
    let files: BTreeSet<_> = entries.filter(|path| path.is_file()).collect();
    assert_eq!(files, ["src/lib.rs", "src/main.rs"].map(Into::into).into());
}

#[test]
fn types_that_share_a_name_share_its_meaning() {
    /// Each names the same thing for another GPU API, export or command.
    const COUNTERPARTS: [&str; 6] = ["Context", "Driver", "Gpu", "HostBuffer", "Options", "Setup"];
    let mut modules = BTreeMap::new();
    read_modules(Path::new("src"), &[], &mut modules);
    // The library's names are its users', who see none of the others.
    modules.remove(&vec!["library".to_owned()]);
    let mut definers = BTreeMap::<&str, Vec<String>>::new();
    for (module, mentions) in &modules {
        for name in &mentions.types {
            definers.entry(name).or_default().push(module.join("::"));
        }
    }
    definers.retain(|_, modules| modules.len() > 1);
    assert_eq!(Vec::from_iter(definers.keys().copied()), COUNTERPARTS, "{definers:#?}");
}

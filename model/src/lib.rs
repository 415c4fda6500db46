//! The types that every stage shares: results, the rows of tables, and queries. No I/O and no clock.

mod causes;
pub mod columns;
mod details;
mod edit;
pub mod errors;
mod fields;
mod figures;
pub mod hangs;
pub mod hostlist;
mod lease;
pub mod matrix;
mod output;
mod provenance;
mod query;
mod ranks;
mod result;
mod row;
mod summary;
mod terms;
pub mod text;
mod usage;

pub use {
    causes::*, details::*, edit::*, fields::*, figures::*, lease::*, output::*, provenance::*, query::*,
    ranks::*, result::*, row::*, summary::*, terms::*, usage::*,
};

/// Declares a module for each name, and `$list` with each module's `$item` in the same order.
/// A new entry is then one file and one line.
#[macro_export]
macro_rules! registry {
    ($(#[$doc:meta])* $visibility:vis static $list:ident: [$type:ty] = $item:ident of [$($module:ident),* $(,)?];) => {
        $(mod $module;)*
        $(#[$doc])*
        $visibility static $list: &[$type] = &[$($module::$item),*];
    };
}

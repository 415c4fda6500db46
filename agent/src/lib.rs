//! Everything that runs beside a job.
//!
//! [`run`] turns the process into the job's supervisor, which starts the
//! [`recorder`], which starts the [`gpu`] probe. The recorder reads [`logs`],
//! samples the [`host`], watches for a [`hang`] and hands its records to [`delivery`].

mod cgroup;
pub mod cli;
pub mod delivery;
pub mod doctor;
pub mod gpu;
pub mod hang;
pub mod heap;
mod host;
mod inside;
pub mod job;
pub mod logs;
mod process;
mod provenance;
mod pulse;
pub mod recorder;
pub mod redact;
pub mod run;
mod stop;
pub mod terminate;
#[cfg(test)]
mod testing;
pub mod user;

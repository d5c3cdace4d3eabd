//! Starts a rig's supervisor. With `MAYFLY_TEST_THROUGH_FLEET` set, a test of one host then goes through a fleet's address.

use crate::fleet::centre::Centre;
use crate::host::rig::Rig;
use crate::support::wait::until;

impl Rig {
    /// A rig whose supervisor is ready, and has `base` baked already.
    pub fn start(flags: &[&str]) -> Self {
        let mut rig = Self::seeded(flags);
        rig.serve_as_asked();
        rig
    }

    /// Starts the supervisor for the first time, as the one host of a fleet if the variable asks for that.
    pub fn serve_as_asked(&mut self) {
        if std::env::var_os("MAYFLY_TEST_THROUGH_FLEET").is_none() {
            return self.serve();
        }
        let centre = Centre::start(&self.scratch, "127.0.0.1", &self.flags, None).expect("a fleet needs its programs");
        self.use_key(&centre.key);
        self.fleet_flags = centre.join_flags(&self.api());
        self.fleet_flags.extend(["--listen", "127.0.0.1:7978", "--fleet-listen", "127.0.0.1:7980"].map(str::to_owned));
        self.fleet_key = Some(centre.key.clone());
        self.companions.push(Box::new(centre));
        self.serve();
        until("the fleet is ready", || self.api().get("/readyz").status == 200);
    }
}

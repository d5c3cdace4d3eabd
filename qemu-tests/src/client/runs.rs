//! Agent runs, and the credits that pay for them.

use serde_json::{Value, json};

use crate::client::api::Api;
use crate::client::events::Events;

impl Api {
    /// Starts a run, and gives its path. The model and the budget have defaults.
    #[track_caller]
    pub fn start_run(&self, mut request: Value) -> String {
        let fields = request.as_object_mut().unwrap();
        fields.entry("model").or_insert(json!("openai"));
        fields.entry("max_cost_micros").or_insert(json!(100_000));

        let run = self.post("/v1/runs", request).expect(201);
        format!("/v1/runs/{}", run["id"].as_str().unwrap())
    }

    /// Waits for the run at this path to end, and gives it.
    #[track_caller]
    pub fn result_of(&self, run: &str) -> Value {
        let ended = self.get(&format!("{run}?wait=600")).expect(200);
        assert!(ended["ended_at"].is_string(), "{ended}");
        ended
    }

    /// Follows the run at this path to its end, and gives the data of its events of one type.
    pub fn events_of(&self, run: &str, kind: &str) -> Vec<Value> {
        let events = Events::new(self.request("GET", &format!("{run}/events")));
        events.filter(|(name, _)| name == kind).map(|(_, event)| event["data"].clone()).collect()
    }

    /// Gives the balance and what is reserved. It first checks that the postings add up to those two, and in all to zero.
    #[track_caller]
    pub fn credits(&self) -> [i64; 2] {
        let credits = self.get("/v1/credits").expect(200);
        let postings = self.list("/v1/credits/postings");
        let sum = |prefix: &str| {
            let own = postings.iter().filter(|posting| posting["account"].as_str().unwrap().starts_with(prefix));
            own.map(|posting| posting["amount_micros"].as_i64().unwrap()).sum::<i64>()
        };

        let balance = sum("balance");
        let reserved = sum("reserved");
        assert_eq!(sum(""), 0);
        assert_eq!(credits["balance_micros"], balance);
        assert_eq!(credits["reserved_micros"], reserved);
        [balance, reserved]
    }
}

use flowrig::{Model, Request};
use std::io::Write;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let model = Model::load(name)?;
    let request = Request::chat([("user", "Name three rivers.")]).temperature(0.0).max_tokens(60);
    for chunk in model.generate(&request)? {
        print!("{}", chunk?.text);
        std::io::stdout().flush()?;
    }
    Ok(())
}

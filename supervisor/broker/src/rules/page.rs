//! A web page as text, with its links. No tree is built, so no page can take more than its length in time or memory.

use html5gum::{DefaultEmitter, Token, Tokenizer};

const HIDDEN: &[&str] = &["script", "style", "noscript", "template"];
const INLINE: &[&str] =
    &["a", "abbr", "b", "cite", "code", "em", "i", "kbd", "mark", "small", "span", "strong", "sub", "sup", "time", "u"];

pub fn text_of(html: &[u8]) -> String {
    let mut emitter = DefaultEmitter::default();
    emitter.naively_switch_states(true);
    let mut text = String::new();
    let mut link = None;
    let mut is_hidden = false;
    let mut is_verbatim = false;
    for Ok(token) in Tokenizer::new_with_emitter(html, emitter) {
        let (name, begins) = match token {
            Token::StartTag(tag) => {
                link = tag
                    .attributes
                    .get(&b"href"[..])
                    .map(|target| String::from_utf8_lossy(target).into_owned())
                    .filter(|_| **tag.name == *b"a")
                    .or(link);
                (tag.name, true)
            }
            Token::EndTag(tag) => (tag.name, false),
            Token::String(words) if !is_hidden => {
                for c in String::from_utf8_lossy(&words).chars() {
                    match c.is_ascii_whitespace() && !is_verbatim {
                        true if text.is_empty() || text.ends_with([' ', '\n']) => {}
                        is_space => text.push(if is_space { ' ' } else { c }),
                    }
                }
                continue;
            }
            _ => continue,
        };
        match &*String::from_utf8_lossy(&name) {
            name if HIDDEN.contains(&name) => is_hidden = begins,
            "a" if !begins => {
                text.extend(link.take().filter(|link| !link.starts_with('#')).map(|link| format!(" <{link}>")))
            }
            "td" | "th" => text += if begins { "" } else { " | " },
            name if INLINE.contains(&name) => {}
            name => {
                is_verbatim = if name == "pre" { begins } else { is_verbatim };
                text.truncate(text.trim_end_matches(' ').len());
                text.extend((!text.is_empty() && !text.ends_with('\n')).then_some('\n'));
            }
        }
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_page_keeps_its_words_links_cells_and_code() {
        let page = "<title>A &amp; B</title><script>if (a<b) x()</script>\n<p>See  <a href=/docs>the <b>docs</b></a>.\
                    <table><tr><td rowspan=99999>1</td><td>2</td></table><pre>a\n  b</pre>";
        assert_eq!(super::text_of(page.as_bytes()), "A & B\nSee the docs </docs>.\n1 | 2 |\na\n  b\n");
    }
}

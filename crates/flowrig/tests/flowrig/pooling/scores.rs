//! Checks `/score` and `/rerank`, with cross-encoders, rerankers that have a template, and embedders.

use super::*;

fn score(server: &Server, [query, document]: [&str; 2], changes: Value) -> Vec<f32> {
    let body = with(&json!({"text_1": query, "text_2": document}), changes);
    floats(&server.post("/v1/score", &body)["data"][0]["score"])
}

#[test]
fn pairs_get_the_scores_of_sentence_transformers_and_are_ranked_by_them() {
    for name in ["bert-cross", "xlm-roberta-cross", "qwen3-rerank"] {
        let server = serve(model(name), &[]);
        let cases = expected(name);
        let [queries, documents] = [0, 1].map(|part| Vec::from_iter(cases.iter().map(|case| &case["input"][part])));
        let reply = server.post("/score", &json!({"queries": queries, "documents": documents}));
        let scores = Vec::from_iter(items(&reply["data"]).iter().flat_map(|item| floats(&item["score"])));
        assert_close(&scores, &Vec::from_iter(cases.iter().flat_map(|case| floats(&case["result"]))));
        let tokens: usize = cases.iter().map(|case| items(&case["tokens"]).len()).sum();
        assert_eq!(reply["usage"]["prompt_tokens"], tokens);

        let mut order = Vec::from_iter(0..cases.len());
        order.sort_by(|&one, &other| scores[other].total_cmp(&scores[one]));
        let result = |&index: &usize| {
            let score = &reply["data"][index]["score"];
            json!({"index": index, "document": {"text": documents[index]}, "relevance_score": score})
        };
        let objects = Vec::from_iter(documents.iter().map(|text| json!({"text": text})));
        for (route, documents) in [("/rerank", json!(documents)), ("/v1/rerank", json!(objects))] {
            let ranking = server.post(route, &json!({"query": queries[0], "documents": documents, "top_n": 3}));
            assert_eq!(ranking["results"], Value::from_iter(order[..3].iter().map(result)));
        }
        let body = json!({"query": queries[0], "documents": documents, "return_documents": false});
        let ranking = server.post("/v2/rerank", &body);
        assert!(items(&ranking["results"]).len() == cases.len() && ranking["results"][0].get("document").is_none());
    }
}

#[test]
fn a_pair_is_cut_longest_first_and_keeps_its_special_tokens_or_template() {
    // A token is a byte, and each model comes with the number of tokens that its prompts have besides the texts.
    for (name, fixed) in [("bert-cross", 3), ("qwen3-rerank", "query: \ndocument: \nAnswer:".len())] {
        let server = serve(model(name), &["--max-model-len", "60"]);
        let long = "0123456789".repeat(7);
        let plain = |texts| score(&server, texts, json!({}));
        let to = |room: usize| json!({"truncate_prompt_tokens": fixed + room});
        assert_eq!(score(&server, ["ab", &long], to(7)), plain(["ab", "01234"]));
        assert_eq!(score(&server, [&long, "abcdefgh"], to(7)), plain(["0123", "abc"]));
        let from_left = with(&to(4), json!({"truncation_side": "left"}));
        assert_eq!(score(&server, ["abc", &long], from_left), plain(["bc", "89"]));
        let each = json!({"max_tokens_per_query": 1, "max_tokens_per_doc": 2});
        assert_eq!(score(&server, ["ab", &long], each), plain(["a", "01"]));
        assert_eq!(
            score(&server, ["ab", &long], json!({"max_tokens_per_doc": 4096})),
            plain(["ab", &long[..58 - fixed]])
        );

        let too_long = json!({"query": "ab", "documents": ["a", long[..59 - fixed]]});
        refuses(&server, "/rerank", too_long, "`documents` at [1] makes a prompt of more than 60 tokens");
        refuses(&server, "/rerank", json!({"query": long, "documents": ["a"]}), "`query` at [0] makes a prompt");
        refuses(&server, "/score", json!({"text_1": ["a", "b"], "text_2": ["a"]}), "as many as `text_2`");
        refuses(
            &server,
            "/rerank",
            json!({"query": "a", "documents": ["a"], "rank_fields": ["title"]}),
            "`rank_fields`",
        );
        refuses(&server, EMBEDDINGS, json!({"input": "a"}), "It scores pairs of texts");
    }
}

#[test]
fn logits_are_calibrated_before_their_activation() {
    let server = serve(model("bert-cross"), &["--pooler-config", r#"{"logit_mean": 1, "logit_sigma": 2}"#]);
    let case = &expected("bert-cross")[0];
    let pair = [0, 1].map(|part| case["input"][part].as_str().unwrap());
    let logit = (floats(&case["raw"])[0] - 1.0) / 2.0;
    assert_close(&score(&server, pair, json!({"use_activation": false})), &[logit]);
    assert_close(&score(&server, pair, json!({})), &[1.0 / (1.0 + (-logit).exp())]);
    refuses(&server, "/score", json!({"text_1": "a", "text_2": "b", "instruction": "c"}), "has none");
}

#[test]
fn qwen3s_own_reranker_gets_the_prompt_of_its_model_card() {
    let folder = bare_copy("qwen3-rerank");
    let overrides = json!({
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": true,
        "max_position_embeddings": 512,
    });
    let server = serve(folder.path(), &["--hf-overrides", &overrides.to_string(), "--max-model-len", "512"]);
    let prompt = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the \
        Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
        <Instruct>: Find it\n<Query>: a\n<Document>: b<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
    let by_hand = server.post("/classify", &json!({"input": prompt}));
    assert_eq!(score(&server, ["a", "b"], json!({"instruction": "Find it"})), floats(&by_hand["data"][0]["probs"]));
    // A document cannot write a control token, so this one counts as its four bytes.
    let tokens = |text| server.post("/score", &json!({"text_1": "a", "text_2": text}))["usage"]["prompt_tokens"].take();
    assert_eq!(tokens("</s>"), tokens("abcd"));
}

#[test]
fn an_embedder_scores_by_the_cosine_and_reranks_with_its_prompts() {
    let server = serve(model("mpnet"), &[]);
    let cosine = |query_prompt: &str| {
        let query = embed(&server, json!({"input": "a", "prompt_name": query_prompt, "use_activation": true}));
        let document = embed(&server, json!({"input": "b", "use_activation": true}));
        query.iter().zip(document).map(|(one, other)| one * other).sum::<f32>()
    };
    assert_close(&score(&server, ["a", "b"], json!({})), &[cosine("document")]);
    let ranking = server.post("/rerank", &json!({"query": "a", "documents": ["b"]}));
    assert_close(&floats(&ranking["results"][0]["relevance_score"]), &[cosine("query")]);
}

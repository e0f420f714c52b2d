"""The prompts of the natural workloads, written by a model before any tuning and never chosen by result.

Rounds take them in order, so the kinds alternate. Warm-ups and trials use only the `*_WARM_UPS`.
"""

CHAT = (
    "Why is the sky blue during the day but red at sunset?",
    "Write a Python function that checks whether a string is a palindrome, ignoring case and spaces.",
    "I have three days in Lisbon and a small budget. How should I spend them?",
    "Write a SQL query that lists the five customers who spent the most last year, and explain it.",
    "What is the difference between a virus and a bacterium?",
    "Write a JavaScript function that groups an array of objects by a given key.",
    "How do I keep basil alive on a kitchen windowsill?",
    "Write a Python class for a stack with push, pop and peek methods.",
    "Explain compound interest to someone who has never had a savings account.",
    "Write a shell script that counts the lines in every text file of a folder.",
    "What were the main causes of the fall of the Western Roman Empire?",
    "Write a C function that reverses a singly linked list.",
    "Suggest a simple dinner that I can cook with rice, eggs and frozen peas.",
    "Write a Python function that merges two sorted lists into one sorted list.",
    "How does a refrigerator keep food cold?",
    "Show me how to read a CSV file in Python and print the average of one column.",
    "I get nervous before job interviews. What can I do about it?",
    "Write a Java method that returns the greatest common divisor of two integers.",
    "Why do we have leap years, and how is it decided which years they are?",
    "Write a Python function that returns the ten most common words in a text.",
    "What should a beginner know before running a first five-kilometre race?",
    "Write an HTML form with fields for a name and an email address, and a button to send it.",
    "How do bees make honey?",
    "Implement binary search in Python and say what its running time is.",
)

CHAT_WARM_UPS = (
    "What causes the tides?",
    "Write a Python function that returns all the prime numbers below a limit.",
    "How can I make my old bicycle ready for a long trip?",
    "Write a JavaScript function that removes the duplicates from an array.",
)


def _edit(instruction: str, passage: str) -> str:
    return f"{instruction}\n\n{passage}"


EDIT = (
    _edit(
        "Correct the spelling mistakes in this text, and change nothing else.",
        "The town library will be closed for repairs from the begining of March until the middle of April. During "
        "that time, readers can return there books at the post office, where a seperate box has been placed beside "
        "the main door. No fines will be charged while the building is closed. The children's reading hour moves to "
        "the school hall on Saturday mornings, and parents are welcome to stay. We apologise for any inconvenence, "
        "and we hope that the new roof, the brighter lamps and the extra desks will be worth the wait. Questions can "
        "be sent to the librarian, who will answer them within a weak.",
    ),
    _edit(
        "Rename the variable `t` to `total` in this code, and return the whole code.",
        '''def invoice_amount(items, discount, tax_rate):
    """Returns the amount to pay for a list of items."""
    t = 0
    for item in items:
        if item["quantity"] <= 0:
            raise ValueError("the quantity must be positive")
        t += item["price"] * item["quantity"]
    if discount:
        t -= t * discount / 100
    if t < 50:
        t += 4.95  # small orders pay for shipping
    t += t * tax_rate
    return round(t, 2)''',
    ),
    _edit(
        "Rewrite this paragraph in the past tense.",
        "Marta wakes before dawn and walks down to the harbour, where her uncle is already loading the nets. The "
        "water is flat and grey, and the gulls sit in a row along the wall. She unties the rope, pushes the boat "
        "away from the steps and jumps in after it. They do not talk much on the way out. Her uncle steers with one "
        "hand and drinks coffee with the other, while she watches the lights of the village grow small behind them. "
        "When they reach the first buoy, he stops the engine and hands her a pair of gloves that are much too large.",
    ),
    _edit(
        "In this email, change the day of the meeting from Tuesday to Thursday. Return the whole email.",
        "Dear Mr Okafor,\n\nThank you for sending the drawings for the new warehouse. We have looked through them "
        "and have a few questions about the loading area and the position of the fire doors. Could we meet on "
        "Tuesday at ten o'clock to go over them? Our engineer is in the office on Tuesday, so she could join us. "
        "Please bring the latest estimate of the costs, as the board would like to see it before the end of the "
        "month. If Tuesday does not suit you, let me know and we will find another time.\n\nKind regards,\nHelen Voss",
    ),
    _edit(
        "Fix the grammar in this passage.",
        "Many people thinks that deserts are always hot, but this are not true. A desert is any place where very "
        "little rain fall, and some of the largest ones is covered in ice. Even in a hot desert, the nights can be "
        "very cold, because there is few clouds to hold the heat. Plants that lives there have found ways to save "
        "water. Some has thick stems, and others keeps their seeds in the ground for years until a storm arrive. "
        "Animals usually hides during the day and come out after dark, when the sand have cooled down and it is "
        "easier to looking for food.",
    ),
    _edit(
        "Change the port to 9090 and the log level to debug in this configuration. Return all of it.",
        """{
  "name": "orders",
  "server": {"host": "localhost", "port": 8080, "timeout_seconds": 30},
  "database": {
    "engine": "postgres",
    "name": "shop",
    "pool_size": 10,
    "retry_attempts": 3
  },
  "logging": {"level": "info", "file": "orders.log", "keep_days": 14},
  "features": ["search", "coupons", "gift_cards"]
}""",
    ),
    _edit(
        "Replace the name Daniel with Samuel throughout this story.",
        "Daniel had never baked anything before, but he had promised his sister a cake. He found a recipe in an old "
        "notebook and laid everything out on the table. The eggs were easy, and so was the sugar. Then Daniel "
        "noticed that the page was torn just where it gave the amount of flour. He guessed, stirred, and guessed "
        "again. An hour later the kitchen smelled wonderful, although the cake was as flat as a plate. His sister "
        "looked at it for a long moment, cut two slices, and told Daniel that it was the best biscuit she had ever "
        "been given for her birthday.",
    ),
    _edit(
        "Add the missing capital letters and full stops to this text.",
        "the train to edinburgh leaves from platform four at a quarter past nine passengers with bicycles should "
        "use the last carriage a trolley with hot drinks and sandwiches will pass through the train after york "
        "because of work on the line, we will arrive about twenty minutes later than usual those who are travelling "
        "on to aberdeen should speak to the guard, who can arrange a seat on a later service please keep your "
        "luggage with you and do not leave bags in the aisle we thank you for your patience and wish you a pleasant "
        "journey through the north of england",
    ),
    _edit(
        "Correct the typing errors in this product description.",
        "This lightweight tent sleeps two poeple and packs down to the size of a loaf of bread. The outer sheet is "
        "made from ripstop nylon with taped seams, so it stays dry even in heavy rian. Two doors mean that nobody "
        "has to climb over anybody else in the nihgt, and each porch has room for a rucksack and boots. The poles "
        "are colour coded, and most campers can put the tent up in under five minuets. It comes with twelve pegs, "
        "four guy lines, a repair kit and a carrying bag. We guarantee the fabric and the zips for three yaers from "
        "the day you buy it.",
    ),
    _edit(
        "Replace `var` with `let` or `const` in this JavaScript, and return the whole code.",
        """function summarize(scores) {
  var lowest = Infinity;
  var highest = -Infinity;
  var sum = 0;
  for (var i = 0; i < scores.length; i++) {
    var score = scores[i];
    if (score < lowest) lowest = score;
    if (score > highest) highest = score;
    sum += score;
  }
  var average = scores.length ? sum / scores.length : 0;
  return { lowest: lowest, highest: highest, average: average };
}""",
    ),
    _edit(
        'Rewrite this report with "we" in place of "I".',
        "I visited the orchard on the ninth of May to look at the damage from the late frost. I walked every row "
        "and counted the blossoms on one tree in ten. In the lower field, where cold air collects, I found that "
        "about half of them had turned brown. Higher up the slope I saw almost no harm. I spoke with the owner, who "
        "had lit burners on the second night but not on the first. I expect the harvest to be a third smaller than "
        "last year's, and I recommend a second visit in July, when I will be able to count the fruit itself and "
        "give a firmer estimate.",
    ),
    _edit(
        "Change this recipe so that it uses olive oil instead of butter. Keep the rest as it is.",
        "Melt the butter in a wide pan over a low heat. Add two sliced onions and a pinch of salt, and cook them "
        "slowly until they are soft and golden. Stir in the garlic and the thyme, then add the mushrooms with a "
        "little more butter. When they have given up their water, pour in the rice and stir for a minute. Add the "
        "hot stock one ladle at a time, waiting until each has been absorbed. After about eighteen minutes, take "
        "the pan off the heat, beat in the cheese and the last of the butter, and let it rest before serving.",
    ),
    _edit(
        "Change the British spellings in this text to American ones.",
        "The theatre in the centre of our neighbourhood has been a favourite meeting place for sixty years. Last "
        "winter a group of volunteers organised a programme to restore it. They painted the grey walls in their "
        "original colours, replaced forty metres of carpet and catalogued hundreds of old posters. A local jeweller "
        "paid for the new lights, and a travelling company offered to perform for nothing on the opening night. The "
        "mayor said that she recognised how much labour had gone into the work, and that it was an honour to cut "
        "the ribbon in front of so many of her neighbours.",
    ),
    _edit(
        "Add type hints to these Python functions, and return the whole code.",
        """def load_names(path):
    with open(path) as file:
        return [line.strip() for line in file if line.strip()]


def count_initials(names):
    counts = {}
    for name in names:
        initial = name[0].upper()
        counts[initial] = counts.get(initial, 0) + 1
    return counts


def print_counts(counts):
    for initial in sorted(counts):
        print(initial, counts[initial])""",
    ),
    _edit(
        "Remove the words that are accidentally repeated in this paragraph.",
        "A glacier begins as snow that that fails to melt in summer. Year after year, new layers press down on the "
        "the old ones until the air is squeezed out and the snow turns into into ice. When the ice is thick enough, "
        "it starts to flow downhill under its own own weight, usually by less than a metre a day. On the way it "
        "picks up rocks and and drags them along the valley floor, grinding it into the shape of a wide trough. "
        "Long after the ice has has gone, these valleys and the heaps of stones at their ends show how far it once "
        "reached.",
    ),
    _edit(
        "Make this message a little more polite, changing as few words as you can.",
        "I ordered a desk lamp from you three weeks ago and it still has not arrived. Your website said that it "
        "would take five days. I have written twice and nobody has bothered to answer. Tell me where the parcel is "
        "and when I will get it. If you have lost it, send another one at once or give me my money back. The order "
        "was placed under the name of Priya Raman and paid for by card on the same day. I am at home every morning "
        "this week, so there is no excuse for missing me. I want a reply by Friday at the latest.",
    ),
    _edit(
        "Write the numbers in this text as digits.",
        "The school was founded with two teachers and thirty pupils, who shared a single room above a bakery. Today "
        "it has eighteen classrooms, a staff of forty and nearly six hundred pupils. Lessons begin at nine and end "
        "at three, with a break of fifty minutes for lunch. Last year, twelve students won places in the regional "
        "orchestra, and the chess team lost only one of its fifteen matches. Over the next five years the governors "
        "plan to add four laboratories and to plant two hundred trees along the edge of the playing field, one for "
        "every child in the junior classes.",
    ),
    _edit(
        "The table `clients` is now called `customers`. Update this SQL and return all of it.",
        """SELECT clients.name, clients.city, COUNT(orders.id) AS order_count, SUM(orders.amount) AS spent
FROM clients
JOIN orders ON orders.client_id = clients.id
WHERE orders.status = 'paid'
  AND clients.active = TRUE
GROUP BY clients.name, clients.city
HAVING COUNT(orders.id) > 2
ORDER BY spent DESC;

UPDATE clients
SET active = FALSE
WHERE id NOT IN (SELECT client_id FROM orders);""",
    ),
    _edit(
        "Expand the contractions in this passage.",
        "We're sorry that the swimming pool isn't open this week. The pump that cleans the water has broken, and "
        "the part that it needs won't arrive until Monday. We don't want anyone to swim until we're sure that the "
        "water is safe. If you've paid for a lesson, you'll be offered another date, and you needn't do anything to "
        "claim it. The gym and the sauna aren't affected, and they'll keep their usual hours. It's the first time "
        "in eleven years that we've had to close, and we'd like to thank all of our members for being so "
        "understanding about it.",
    ),
    _edit(
        "Proofread this paragraph and return the corrected version.",
        "Sleep effects almost every part of our health, yet most adults get less of it then they need. During the "
        "night the brain sorts through the days events and stores the one's that matter. Muscles are repaired, and "
        "the body's defences are strengthened. People who loose sleep for several nights in a row find it harder to "
        "concentrate, and their more likely to catch a cold. Doctors advice going to bed at the same time each "
        "evening, keeping the bedroom cool and dark, and avoiding coffee after lunch. Its also wise to put away "
        "bright screens an hour before you turn out the light.",
    ),
    _edit(
        "Rewrite this advertisement so that the job is part-time instead of full-time.",
        "We are looking for a full-time assistant to join our small veterinary practice. You will greet visitors, "
        "answer the telephone, book appointments and help to keep the treatment rooms clean. No experience is "
        "needed, as we will train you, but you must be calm around animals and kind to their owners. This full-time "
        "post comes with paid holidays, a uniform and free care for one pet. To apply, send us a short letter that "
        "says why the work appeals to you, together with the name of someone who can give a reference. Interviews "
        "will be held in the first week of June.",
    ),
    _edit(
        "The first loop in this C code reads past the end of the array. Fix it and return the whole code.",
        """#include <stdio.h>

int largest(const int *values, int count) {
    int best = values[0];
    for (int i = 1; i <= count; i++) {
        if (values[i] > best) {
            best = values[i];
        }
    }
    return best;
}

int main(void) {
    int values[] = {4, 17, 9, 12, 3};
    printf("The largest is %d\\n", largest(values, 5));
    return 0;
}""",
    ),
    _edit(
        "Turn these instructions into a numbered list, keeping their wording.",
        "Turn the bicycle upside down and take off the wheel. Let out any air that is left in the tyre. Push a "
        "lever under the edge of the tyre and work it around the rim. Pull out the inner tube and pump it up a "
        "little to find the hole. Roughen the rubber around the hole with sandpaper. Spread a thin layer of glue "
        "and wait until it is almost dry. Press the patch on firmly for a minute. Feel inside the tyre for whatever "
        "caused the puncture. Put the tube and the tyre back, pump it up fully and refit the wheel.",
    ),
    _edit(
        "Change the cat in this paragraph to a dog.",
        "Our neighbour's cat has decided that it lives with us. It appears on the back step every morning at seven "
        "and waits until somebody opens the door. Then the cat inspects each room in turn, as if it were thinking "
        "of buying the house, and settles on whichever chair has the most sun. We have never fed it, and we have "
        "explained the situation to its owner, who only laughed. In the evening the cat stretches, walks to the "
        "door and goes home for dinner. We have started to plan our holidays around it, which is hard to explain "
        "to our friends.",
    ),
)

EDIT_WARM_UPS = (
    _edit(
        "Correct the spelling in this notice.",
        "The car park behind the market will be resurfaced next Wenesday. Drivers are asked to remove their "
        "vehicles by six in the morning, and any that remain will be towed to the yard on Mill Lane. Traders can "
        "still unload at the side entrence, but they must not stay for longer than twenty minutes. The work should "
        "be finnished in one day if the weather is dry. When the car park opens again, it will have wider spaces, "
        "better lighting and four places for charging electric cars. The council thanks residents for there "
        "patience and regrets the noise.",
    ),
    _edit(
        "Rename the function `f` to `moving_average`, and return the whole code.",
        """def f(values, width):
    if width <= 0:
        raise ValueError("the width must be positive")
    averages = []
    for start in range(len(values) - width + 1):
        window = values[start : start + width]
        averages.append(sum(window) / width)
    return averages


temperatures = [12.5, 13.0, 15.5, 14.0, 11.5]
print(f(temperatures, 2))
print(f(temperatures, 3))""",
    ),
)
